"""What a saved model inherits from the folder or repo that it was loaded from."""

import re
import warnings
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from pree_hf.errors import HubError, ManifestError, ModelError, PreeWarning
from pree_hf.hub.card import CARD_NAME, decode_card
from pree_hf.keys.manifest import MANIFEST_NAME, Manifest, read_manifest
from pree_hf.models.download import Source, is_repo_id, locate

LICENCE = re.compile(
    r"(?i)([\w-]*[_-])?(licen[cs]e|notices?|copying|use_policy|terms)([_-][\w-]+|-[\d.]+)*(\.(txt|md|rst|pdf|html))?"
)
# Files that other tools need and that saving a model and its tokenizer does not write.
_COMPANION = re.compile(
    r"\w*processor_config\.json|audio_tokenizer_config\.json|chat_template\.json|tokenizer\.model"
)


@dataclass(frozen=True)
class Origin:
    """Read whole before the edit, so that saving needs no network."""

    folder: Path | None = None
    repo_id: str | None = None
    commit: str | None = None
    card: str = field(default="", repr=False)
    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    manifest: Manifest | None = None


def read_origin(name: str | PathLike[str], revision: str | None = None) -> Origin:
    try:
        source = locate(name, revision, cached_will_do=True)
        wanted = {file for file in source.files if LICENCE.fullmatch(file) or _COMPANION.fullmatch(file)}
        wanted |= source.files & {CARD_NAME, MANIFEST_NAME}
        folder = source.fetch(wanted)
    except HubError as error:
        raise ModelError(str(error)) from None
    present = {file for file in wanted if (folder / file).is_file()}
    if absent := sorted(wanted - present):
        _warn(f"{', '.join(absent)} of {name} could not be fetched, and will not be saved with the model.")
    files = {file: (folder / file).read_bytes() for file in present - {MANIFEST_NAME}}
    return Origin(
        folder=source.folder,
        repo_id=source.name if source.commit else None,
        commit=source.commit,
        card=decode_card(files.pop(CARD_NAME, b""), name),
        files=files,
        manifest=_manifest_of(source, folder) if MANIFEST_NAME in present else None,
    )


def origin_of_loaded(name: str) -> Origin:
    """A model in memory knows its name but not its commit, which is certain only if one alone is cached."""
    if not name:
        return Origin()
    commits = [] if Path(name).is_dir() or not is_repo_id(name) else _cached_commits(name)
    try:
        origin = read_origin(name, commits[0] if len(commits) == 1 else None)
    except ModelError as error:
        _warn(f"The model's card and licence will not be saved with it. {error}")
        return Origin()
    return origin if len(commits) == 1 else replace(origin, commit=None)


def _cached_commits(repo_id: str) -> list[str]:
    repo = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model"))
    return [config.parent.name for config in repo.glob("snapshots/*/config.json")]


def _manifest_of(source: Source, folder: Path) -> Manifest | None:
    try:
        return read_manifest(folder)
    except ManifestError:
        _warn(f"The manifest of {source.name} is not valid, so the new one will not name it as its previous.")
        return None


def _warn(message: str) -> None:
    warnings.warn(message, PreeWarning, stacklevel=2)
