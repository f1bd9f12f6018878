"""What a saved model inherits from the folder or repo that it was loaded from."""

import json
import posixpath
import re
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Self

from pree_hf.errors import HubError, InputError, ManifestError, ModelError, warn
from pree_hf.hub.card import BASE_FOLDER, CARD_NAME, as_full_model, decode_card, fine_tune_card
from pree_hf.hub.file_kinds import is_document, is_licence
from pree_hf.keys.manifest import MANIFEST_NAME, Manifest, read_manifest
from pree_hf.keys.published_files import is_plain_path
from pree_hf.models import checkpoints
from pree_hf.models.checkpoints import Checkpoint, is_tokenizer_file, locate_base
from pree_hf.models.source import Source, is_repo_id, locate, snapshots_of

# Files that other tools need and that saving a model and its tokenizer does not write.
_COMPANION = re.compile(r"\w*processor_config\.json|audio_tokenizer_config\.json|\w*SYSTEM_PROMPT\.txt")
# What an `auto_map` in the configs leads to. It is copied, and never run.
_MODEL_CODE = re.compile(
    r"(configuration|modeling|tokenization|(\w+_)?processing|feature_extraction)_\w+\.py"
)


@dataclass(frozen=True)
class Origin:
    """All but the weights is read before the edit, so that saving needs no network."""

    folder: Path | None = None
    repo_id: str | None = None
    commit: str | None = None
    card: str = field(default="", repr=False)
    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    manifest: Manifest | None = None
    # Of an adapter, those of its base.
    weights: Checkpoint | None = field(default=None, repr=False)
    is_adapter: bool = False

    def as_base(self) -> Self:
        """What a fine-tune inherits: no card, and the licence only as that of its base."""
        files = {
            name: content for name, content in self.files.items() if not is_document(posixpath.basename(name))
        }
        # Its own terms push those of earlier bases one folder further down, unless they repeat them.
        deepest_first = sorted(filter(_is_terms, self.files), key=lambda name: -name.count("/"))
        folder = BASE_FOLDER if any(map(is_licence, deepest_first)) else ""
        terms = {self.files[name]: posixpath.join(folder, name) for name in deepest_first}
        files |= {name: content for content, name in terms.items()}
        return replace(self, card=fine_tune_card(self.repo_id, bool(terms)), files=files)


def read_origin(name: str | PathLike[str], revision: str | None = None) -> Origin:
    try:
        source = locate(name, revision, cached_will_do=True)
        origin = _read(source)
        if not origin.weights and (adapter := _first(source, checkpoints.ADAPTER_WEIGHTS)):
            base = locate_base(adapter, "Merge it into its base first.", cached_will_do=True)
            return _merged(origin, _read(base).as_base())
        return origin
    except HubError as error:
        raise ModelError(str(error)) from None
    except OSError as error:
        raise InputError(f"{error.filename or name} cannot be read: {error.strerror}.") from None


def origin_of_loaded(name: str) -> Origin:
    """A model in memory knows its name but not its commit, which is certain only if one alone is cached."""
    if not name:
        return Origin()
    on_hub = is_repo_id(name) and not Path(name).is_dir()
    commits = [config.parent.name for config in snapshots_of(name).glob("*/config.json")] if on_hub else []
    try:
        origin = read_origin(name, commits[0] if len(commits) == 1 else None)
    except ModelError as error:
        warn(f"The model's card and licence will not be saved with it. {error}")
        return Origin()
    return origin if len(commits) == 1 else replace(origin, commit=None)


def _read(source: Source) -> Origin:
    needed = (is_tokenizer_file, _COMPANION.fullmatch, _is_terms)
    wanted = {name for name in source.files if any(test(name) for test in needed)}
    files = _contents(source, wanted | source.files & {CARD_NAME, MANIFEST_NAME, "config.json"})
    card = decode_card(files.pop(CARD_NAME, b""), source.name)
    documents = filter(is_document, source.files - {CARD_NAME})
    linked = {name for name in documents if re.search(rf"(?<![\w-]){re.escape(name)}\b", card)}
    files |= _contents(source, set(filter(is_plain_path, linked)))
    if any(b'"auto_map"' in content for name, content in files.items() if name.endswith("config.json")):
        files |= _contents(source, set(filter(_MODEL_CODE.fullmatch, source.files)))
    files.pop("config.json", None)
    signed = files.pop(MANIFEST_NAME, None) is not None
    for name in (name for name in files if name.endswith("config.json")):
        try:
            json.loads(files[name])
        except ValueError:
            raise InputError(f"{name} in {source.name} is damaged: it is not valid JSON.") from None
    try:
        manifest = read_manifest(source.root) if signed else None
    except ManifestError:
        manifest = None
        warn(f"The manifest of {source.name} is not valid, so the new one will not name it as its previous.")
    return Origin(
        folder=source.folder,
        repo_id=source.name if source.commit else None,
        commit=source.commit,
        card=card,
        files=files,
        manifest=manifest,
        weights=_first(source, checkpoints.WEIGHTS),
    )


def _merged(adapter: Origin, base: Origin) -> Origin:
    """The adapter's own card and files, and whatever else its base has."""
    own_tokenizer = not adapter.files.keys().isdisjoint(checkpoints.VOCABULARIES)
    lent = {
        name: data for name, data in base.files.items() if not (own_tokenizer and is_tokenizer_file(name))
    }
    card = as_full_model(adapter.card, merged=True) if adapter.card.strip() else base.card
    return replace(adapter, card=card, files=lent | adapter.files, weights=base.weights, is_adapter=True)


def _contents(source: Source, names: set[str]) -> dict[str, bytes]:
    if odd := [name for name in names if not is_plain_path(name)]:
        raise InputError(f"{min(odd)!a:.80} in {source.name} has a name that a manifest cannot list.")
    # A cached commit that stands in for the Hub may lack some.
    absent = {name for name in names if source.folder and not source.has_on_disk(name)}
    if absent:
        listed = ", ".join(sorted(absent))
        warn(f"{listed} of {source.name} could not be fetched, and will not be saved with the model.")
    folder = source.fetch(names - absent)
    return {name: (folder / name).read_bytes() for name in names - absent}


def _is_terms(name: str) -> bool:
    *folders, file = name.split("/")
    return bool(is_licence(file)) and set(folders) <= {BASE_FOLDER}


def _first(source: Source, names: tuple[str, ...]) -> Checkpoint | None:
    return next((Checkpoint(source, name) for name in names if name in source.files), None)
