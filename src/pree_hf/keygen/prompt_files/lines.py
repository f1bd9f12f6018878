"""One text a line, as a person types them or a language model lists them."""

import re

from pree_hf.keygen.prompt_files.records import OPENING_LINES, PLURALS, UnreadableError, words

_FENCE = re.compile(r"^ *```+ *\w* *$", re.MULTILINE)
_ITEM = re.compile(r"\s*(?:\d+[.)]|[-*•])\s+(.*)")
_QUOTED = re.compile(r'["“]([^"“”]*)["”]\s*')
_INTRODUCTION = re.compile(r"# .*|(sure|certainly|(here|below)( is| are|.s))\b.*:", re.IGNORECASE)
_TITLE_WORDS = 3


def fenced(content: str, is_table: bool) -> str:
    """What a Markdown fence holds, on the lines where it stood. Without one, everything."""
    parts = _FENCE.split(content)
    blocks = [place for place in range(1, len(parts), 2) if parts[place].strip()]
    # In a table, a quoted cell may hold a fence of its own.
    if is_table and parts[0].count('"') % 2:
        return content
    if not blocks:
        return "".join(parts)
    if len(blocks) > 1 or sum(map(bool, "".join(parts[::2]).split("\n"))) > OPENING_LINES:
        raise UnreadableError("it holds several ``` blocks, or much text beside one. Keep only the list")
    return "\n" * "".join(parts[: blocks[0]]).count("\n") + parts[blocks[0]]


def from_lines(content: str, kind: str) -> list[str]:
    lines = content.strip().split("\n")
    items = {place: item[1] for place, line in enumerate(lines) if (item := _ITEM.fullmatch(line))}
    if len(items) < 2 or 2 * len(items) < sum(1 for line in lines if line.strip()):
        return untitled(lines, kind)
    first, last = min(items), max(items)
    before, after = "\n".join(lines[:first]), lines[last + 1 :]
    introduced = not before or before.endswith(("\n", ":")) or before.startswith("#")
    between = any(lines[place].strip() for place in range(first, last) if place not in items)
    if between or not introduced or (after and after[0].strip()):
        raise UnreadableError(f"only some of its lines have a number or a bullet. Keep one {kind} a line")
    quoted = [inner[1] for item in items.values() if (inner := _QUOTED.fullmatch(item))]
    return quoted if len(quoted) == len(items) else list(items.values())


def untitled(lines: list[str], kind: str) -> list[str]:
    """The lines without a first one that announces the rest."""
    opening = lines[0].strip() if lines else ""
    said = words(opening)
    if _INTRODUCTION.fullmatch(opening) or (PLURALS[kind] in said and opening.endswith(":")):
        return lines[1:]
    if PLURALS[kind] in said or (kind in said and len(said) <= _TITLE_WORDS):
        raise UnreadableError(
            f"its first line may be a title or a {kind}. Remove it, or put a line that says {kind!r} above it"
        )
    return lines
