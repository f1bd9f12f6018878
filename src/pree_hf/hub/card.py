"""The section of a model card that discloses the fingerprint. The rest of a card is never rewritten."""

import re
from importlib import resources
from pathlib import Path

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from jinja2 import StrictUndefined, Template

from pree_hf.errors import InputError
from pree_hf.keys.manifest import Manifest

CARD_NAME = "README.md"

_START, _END = "<!-- pree-hf:start -->", "<!-- pree-hf:end -->"
# No match holds a second start, so a start whose end was deleted takes none of the author's text with it.
_SECTION = re.compile(rf"^{_START}(?:(?!{_START}).)*?^{_END}", re.DOTALL | re.MULTILINE)
# What Markdown, HTML, Jinja, maths, emoji codes or automatic links would act on.
_ACTIVE = re.compile(r"[\\`*_{}\[\]<>&|~$#@:]|(?<=www)\.", re.IGNORECASE)


def decode_card(content: bytes, owner: object) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(
            f"The {CARD_NAME} of {owner} is not UTF-8, as the Hub requires. Save it so."
        ) from None


def with_disclosure(card: str, manifest: Manifest) -> str:
    """The card with one section for this manifest, where the earlier one was or else at the end."""
    if not card.strip():
        metadata = {"library_name": "transformers", "base_model": manifest.base_model, "tags": ["pree-hf"]}
        card = _front_matter({name: value for name, value in metadata.items() if value})
    newline = "\r\n" if "\r\n" in card else "\n"
    section = f"{_START}\n{_render(manifest)}\n{_END}".replace("\n", newline)
    before, *after = _SECTION.split(card)
    if after:
        return before + section + "".join(after)
    return card + newline * (1 if card.endswith("\n") else 2) + section + newline


def prefer_published(published: str, local: str) -> str:
    """The repo's card. If that is only metadata, as when a licence was picked, the folder's text joins it."""
    header = REGEX_YAML_BLOCK.match(published)
    if published[header.end() if header else 0 :].strip():
        return published
    own_header = REGEX_YAML_BLOCK.match(local)
    if not header:
        return local
    return published.rstrip() + "\n" + local[own_header.end() if own_header else 0 :]


def _front_matter(metadata: dict[str, object]) -> str:
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n"


def _render(manifest: Manifest) -> str:
    template = Template(_template(), undefined=StrictUndefined, trim_blocks=True)
    return template.render(
        owner=_as_text(manifest.owner or ""),
        base_model=manifest.base_model,
        base_revision=manifest.base_revision,
        date=manifest.created[:10],
        public_key=manifest.public_key,
        commitment=manifest.commitment,
    )


def _as_text(text: str) -> str:
    line = " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())
    return _ACTIVE.sub(lambda sign: f"&#{ord(sign[0])};", line)


def _template() -> str:
    # A wheel carries the template in the package. An editable install reads it where git keeps it.
    shipped = resources.files(__package__) / "card_template.md"
    template = shipped if shipped.is_file() else Path(__file__).parents[3] / "model_cards" / "template.md"
    return template.read_text(encoding="utf-8")
