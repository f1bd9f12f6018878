"""The Hub's lists of repos, which tell enough to pass over a commit that was checked before."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import NamedTuple

from huggingface_hub import HfApi, ModelInfo

from pree_hf.errors import HubError
from pree_hf.hub.scanning.names import RepoName
from pree_hf.hub.scanning.queries import Query
from pree_hf.hub.scanning.quota import Quota
from pree_hf.models.checkpoints import is_weights
from pree_hf.models.hub_errors import ask_hub
from pree_hf.models.source import is_repo_id

# Of one query. The Hub gives 1,000 a call.
MOST_LISTED = 20_000


class Listed(NamedTuple):
    """A repo. Only a listing tells more than its name."""

    name: RepoName
    named: bool = False
    commit: str | None = None
    gated: bool = False
    private: bool = False
    has_weights: bool = True


@dataclass
class Lister:
    """Makes each query once. One that fails or is cut off still gives what it had."""

    quota: Quota
    most: int
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _made: set[Query] = field(default_factory=set)

    def repos(self, queries: Iterable[Query]) -> list[Listed]:
        """The queries take turns, so that a limit starves none. Each gives its latest changes first."""
        new = [query for query in dict.fromkeys(queries) if query not in self._made]
        self._made.update(new)
        return list(filter(None, chain.from_iterable(zip_longest(*map(self._list, new)))))

    def _list(self, query: Query) -> Sequence[Listed]:
        found: dict[str, Listed] = {}

        def fetch() -> None:
            for info in HfApi().list_models(
                filter=query.filter,
                num_parameters=query.num_parameters,
                author=query.author,
                search=query.search,
                sort="last_modified",
                limit=self.most + 1,
                expand=["sha", "siblings", "gated", "private"],
            ):
                if is_repo_id(info.id):
                    found[info.id] = _listed(info)

        self.quota.wait()
        try:
            ask_hub(query.about, fetch)
        except HubError as error:
            self.errors.append(f"The list of {query.about} could not be had in full. {error}")
        except (ValueError, TypeError, KeyError):
            self.errors.append(f"The Hub's list of {query.about} is malformed.")
        if len(found) > self.most:
            self.notes.append(f"Of {query.about}, only the {self.most:,} that changed last were listed.")
        return list(found.values())[: self.most]


def _listed(info: ModelInfo) -> Listed:
    has_weights = info.siblings is None or any(is_weights(one.rfilename) for one in info.siblings)
    return Listed(RepoName(info.id), False, info.sha, bool(info.gated), bool(info.private), has_weights)
