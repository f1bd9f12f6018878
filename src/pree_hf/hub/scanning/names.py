"""Repos as a user names them: by id or by link, one by one or in a file."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants
from huggingface_hub.errors import HfUriError
from huggingface_hub.utils import parse_hf_uri

from pree_hf.errors import InputError, warn
from pree_hf.keygen.prompt_files import READ_ERRORS, UnreadableError, cause_of, decode
from pree_hf.models.source import is_repo_id
from pree_hf.storage import Location

_MAX_FILE_BYTES = 2**24
# A repo's tabs, which the client's parser refuses, and the tag by which Ollama picks a quantisation.
_TAB = re.compile(r"(\w/[^/]+/[^/:]+)(?:/(?:discussions|commits|settings|tensorboard)(?:/[^/]*)?|:[\w.-]+)$")
_COMMENT = re.compile(r"(?:^|(?<=\s))(?:#|//).*")
_CELLS = re.compile(r"""[,;\t|"'`<>()\[\]“”‘’*]""")  # noqa: RUF001
_BULLET = re.compile(r"^\s*(?:\d+[.)]?|[-•])\s+")
_LINK = re.compile(r"(?i)https?://|hf://|(www\.)?(huggingface|hf)\.co/")
# A date, a fraction or "N/A", in another column.
_NO_NAME = re.compile(r"(?i)[\d/.:-]+|#?n/a")


class RepoName(NamedTuple):
    repo: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision}" if self.revision else self.repo


def parse_repo(text: str) -> RepoName:
    """From `owner/name`, `owner/name@revision` or a link. A path raises, so that the Hub never sees it."""
    text = text.strip()
    if _LINK.match(text):
        return _parse_link(text)
    if os.path.exists(Path(text).expanduser()) and text:  # noqa: PTH110 (never raises)
        raise InputError(
            f"{text!r:.100} is on this disk, and a scan reads the Hub. Give a list of repos with --list, "
            "and a model to `pree-hf verify`."
        )
    repo, _, revision = text.rstrip("/").partition("@")
    if not is_repo_id(repo):
        raise InputError(f"{text!r:.100} is not a repo. Write it as owner/name, or give its link.")
    return RepoName(repo, revision or None)


def _parse_link(text: str) -> RepoName:
    link = _TAB.sub(r"\1", re.split("[?#]", text)[0].rstrip("/"))
    link = re.sub(r"/commit/(?=[0-9a-f]+$)", "/tree/", link.removesuffix(".git"))
    try:
        uri = parse_hf_uri(re.sub(r"(?i)(^|//)www\.", r"\1", link), constants.ENDPOINT)
    except (HfUriError, ValueError):
        uri = None
    if not uri or uri.type != "model":
        # Not the link itself, which may hold a password.
        raise InputError("A link does not lead to a model on the Hub. For an API, use `pree-hf verify`.")
    return RepoName(uri.id, None if uri.revision == "main" else uri.revision)


def read_repo_list(path: Location) -> list[RepoName]:
    """Plain lines, a Markdown list, a table or JSON. A line that names no repo is left out with a warning."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise UnreadableError(f"it is larger than {_MAX_FILE_BYTES >> 20} MiB")
        found, skipped = _read_lines(decode(content))
        if not found:
            raise UnreadableError("it names no repo. Write each as owner/name, or give its link")
    except READ_ERRORS as error:
        raise InputError(f"The list {path} cannot be read: {cause_of(error)}.") from None
    if skipped:
        numbers = ", ".join(map(str, skipped[:10])) + (" and more" if len(skipped) > 10 else "")
        warn(f"These lines of {path} name no repo as owner/name, and are left out: {numbers}.")
    return found


def _read_lines(content: str) -> tuple[list[RepoName], list[int]]:
    found: list[RepoName] = []
    skipped = []
    for number, whole in enumerate(content.split("\n"), 1):
        line = _COMMENT.sub("", whole.replace("\\/", "/"))
        named, faults = [], []
        for text in _names_in(line):
            try:
                named.append(parse_repo(text))
            except InputError as error:
                faults.append((text, error))
        # Beside a repo, a link to another site is a remark.
        if fault := next((error for text, error in faults if not (named and _LINK.match(text))), None):
            raise UnreadableError(f"see line {number}. {fault}".removesuffix("."))
        found += named
        if not named and re.search(r"\w", line):
            skipped.append(number)
    return list(dict.fromkeys(found)), skipped


def _names_in(line: str) -> Iterator[str]:
    """Links anywhere, and ids at the start of a cell. The words after those are a remark."""
    for cell in _CELLS.split(_BULLET.sub("", line)):
        leading = True
        for word in cell.split():
            leading &= "/" in word.strip("/") and not _NO_NAME.fullmatch(word)
            if leading or _LINK.match(word):
                yield word.rstrip(".:")
