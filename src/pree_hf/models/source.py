"""A folder, or a Hub repo pinned to one commit, whose files are fetched only when asked for."""

import glob
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    ModelInfo,
    constants,
    get_cached_repo_tree,
    is_offline_mode,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import CachedRepoTreeNotFoundError, HFValidationError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import tqdm, validate_repo_id

from pree_hf.errors import HubError, ModelError
from pree_hf.models.hub_errors import ask_hub, is_rate_limit

# Far above the shard index of the largest open models.
MAX_JSON_BYTES = 64 * 2**20


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


@dataclass
class Source:
    name: str
    files: frozenset[str]
    folder: Path | None = None
    commit: str | None = None
    hub_options: dict[str, Any] = field(default_factory=dict, repr=False)
    fetched: set[str] = field(default_factory=set, repr=False)
    # In bytes, for the files of a repo.
    sizes: dict[str, int] = field(default_factory=dict, repr=False)
    # None for a folder, and for a repo of which the Hub was not asked.
    public: bool | None = None

    @property
    def from_hub(self) -> bool:
        """Whether this is a repo, or a folder that the Hub's client downloaded one into."""
        if self.commit or not self.folder:
            return True
        in_cache = any(parent.parent.name.startswith("models--") for parent in self.folder.resolve().parents)
        return in_cache or (self.folder / ".cache" / "huggingface").is_dir()

    def fetch(self, names: Iterable[str]) -> Path:
        """Make sure these files are on the disk, and return the folder that their names start from."""
        wanted = set(names)
        if missing := wanted - self.files:
            raise ModelError(f"{self.name} is incomplete: it has no file {min(missing)!r:.100}.")
        self.fetched |= wanted
        # The client would draw its bars with nothing to fetch.
        if not (absent := [name for name in wanted if not self.has_on_disk(name)]):
            return self.root
        if self.folder:
            raise ModelError(f"{min(absent)!r:.100} of {self.name} is not in the cache. Run again online.")
        options = {"allow_patterns": [glob.escape(name) for name in absent], **self.hub_options}
        if not any(name.endswith((".safetensors", ".bin", ".gguf")) for name in absent):
            options["tqdm_class"] = _NoBar
        return Path(ask_hub(self.name, lambda: snapshot_download(self.name, revision=self.commit, **options)))

    @property
    def root(self) -> Path:
        """Where the files lie, or will once they are fetched."""
        return self.folder or snapshots_of(self.name, self.hub_options.get("cache_dir")) / str(self.commit)

    def has_on_disk(self, name: str) -> bool:
        return (self.root / name).is_file()

    def size_of(self, name: str) -> int:
        on_disk = self.folder and self.has_on_disk(name)
        return (self.root / name).stat().st_size if on_disk else self.sizes.get(name, 0)

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.fetch([name]) / name
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ModelError(f"{name} in {self.name} is larger than {MAX_JSON_BYTES >> 20} MB.")
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict):
            raise ModelError(f"{name} in {self.name} is damaged: it is not a JSON object.")
        return content


def snapshots_of(repo_id: str, cache: str | os.PathLike[str] | None = None) -> Path:
    """The folder in which the Hub's client keeps each commit of a repo."""
    root = Path(cache or constants.HF_HUB_CACHE).expanduser().resolve()
    return root / repo_folder_name(repo_id=repo_id, repo_type="model") / "snapshots"


def is_repo_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def locate(name: str | os.PathLike[str], revision: str | None = None, **options: Any) -> Source:
    """The folder of this name if there is one, else the repo. `options` are those of `locate_repo`."""
    path = Path(name).expanduser()
    if os.fspath(name) and path.is_dir():
        if revision:
            raise ModelError(
                f"{name} is a folder, and only a Hub repo has revisions. Leave the revision out."
            )
        return Source(os.fspath(name), _list(path), path.absolute())
    if path.is_file():
        raise ModelError(f"{name} is a file. Give the folder that holds the model's config.json.")
    if not isinstance(name, str) or not is_repo_id(name):
        raise ModelError(f"{name} was not found: it is neither a folder nor a repo id such as owner/name.")
    return locate_repo(name, revision, **options)


def locate_repo(
    repo_id: str, revision: str | None = None, *, cached_will_do: bool = False, **hub_options: Any
) -> Source:
    """Pin a repo to a commit. A cached commit may be stale, so it stands in only offline or if allowed."""

    def pin() -> ModelInfo:
        token = hub_options.get("token")
        info = HfApi().model_info(repo_id, revision=revision, files_metadata=True, token=token)
        # Only this call tells the cache which commit a branch is at, which offline use needs later.
        HfApi().resolve_revision(repo_id, revision=revision, **hub_options)
        return info

    may_stand_in = cached_will_do or is_offline_mode()
    cached = _cached(repo_id, revision, hub_options.get("cache_dir")) if may_stand_in else None
    # Without the commit's listing, nothing tells what the cache lacks, such as the licence.
    listed = bool(cached and cached.sizes)
    try:
        info = ask_hub(repo_id, pin, patient=not listed)
    except HubError as error:
        if not cached:
            raise
        # Downloads have a quota of their own, so the rest of that commit can still be fetched.
        online = listed and is_rate_limit(error)
        return replace(cached, folder=None, hub_options=hub_options) if online else cached
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    public = not info.private
    return Source(repo_id, frozenset(sizes), None, info.sha, hub_options, sizes=sizes, public=public)


def _cached(repo_id: str, revision: str | None, cache: str | None) -> Source | None:
    try:
        tree = get_cached_repo_tree(repo_id, revision=revision, cache_dir=cache)
    except CachedRepoTreeNotFoundError:
        tree = []
    listed = {file.path: file.size for file in tree}
    for name in ("config.json", *listed):
        if isinstance(path := try_to_load_from_cache(repo_id, name, cache, revision), str):
            snapshot = Path(path).parents[name.count("/")]
            return Source(
                repo_id, frozenset(listed) or _list(snapshot), snapshot, snapshot.name, sizes=listed
            )
    return None


def _list(folder: Path) -> frozenset[str]:
    names = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(parent, name) for name in files)
        names += [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    return frozenset(names)
