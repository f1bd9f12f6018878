"""`verify`: does a model, a folder, a GGUF file, a Hub repo or an endpoint carry a fingerprint?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from pree_hf.errors import listing
from pree_hf.keyring.store import Keyring
from pree_hf.keys.keyset import KeySet, KeysLike
from pree_hf.progress import working
from pree_hf.storage import Location
from pree_hf.suspects.base import SuspectOptions
from pree_hf.suspects.endpoint.client import default_budget
from pree_hf.suspects.endpoint.connection import is_url
from pree_hf.suspects.local.checkpoints import may_be_the_model, unread_weights
from pree_hf.suspects.resolve import Search, try_each
from pree_hf.verification.candidates import Candidate, only, resolve_keys
from pree_hf.verification.unedited import examined_on
from pree_hf.verification.verdict import Verdict, most_telling
from pree_hf.verification.weighing import weigh


def verify(
    suspect: PreTrainedModel | Location,
    keys: KeysLike | Sequence[KeySet] | None = None,
    *,
    key_set: str | Sequence[str] | None = None,
    licensees: bool = True,
    unedited: PreTrainedModel | Location | None = None,
    progress: bool = False,
    **options: Any,
) -> Verdict:
    """Ask a suspect the keys, and weigh its answers. What could not be checked raises a `PreeError`.

    Args:
        keys: a key set, a key file, (trigger, target) pairs or a list of key sets. By default, the keyring.
        key_set: chooses among them by one id or several.
        licensees: whether the licensees' keys are asked after a match.
        unedited: the model before the edit, for keys that the editor did not record in this keyring.
        options: for files, `tokenizer`, `revision`, `subfolder`, `gguf_file`, `base` and `device_map`.
            For a URL, the `model` that it serves, the `budget` of queries, and the `timeout` in seconds.
    """
    chosen = SuspectOptions.from_keywords(options)
    with working("Checking the keys", progress):
        candidates = resolve_keys(Keyring(), keys, key_set, licensees)
        if unedited is not None:
            candidates = examined_on(unedited, candidates, chosen)
    if is_url(suspect) and not key_set:
        only(candidates)
    return verify_candidates(suspect, candidates, chosen, licensees, progress)


def verify_candidates(
    suspect: Any, candidates: Sequence[Candidate], options: SuspectOptions, licensees: bool, progress: bool
) -> Verdict:
    if is_url(suspect):
        # An endpoint sees a licensee's keys only after the owner's have matched.
        candidates = [
            replace(owner, licensees=(one,) * licensees) if (owner := one.owner()) else one
            for one in candidates
        ]
        if options.budget is None:
            licensed = sum(len(one.licensees) for one in candidates)
            options = replace(options, budget=default_budget(licensed) * len(candidates))
    with working("Checking the suspect", progress):
        search = try_each(
            suspect, options, lambda one, tries: weigh(one, candidates, tries, progress), progress, True
        )
    verdict = most_telling(search.results)
    if verdict and len(search.checkpoints) > 1:
        return verdict.amend(f"The match is in {verdict.checkpoint}.")
    return verdict if verdict or not search.checkpoints else _naming_unread(verdict, search, options)


def _naming_unread(verdict: Verdict, search: Search[Verdict], options: SuspectOptions) -> Verdict:
    first = search.checkpoints[0]
    if not (unread := sorted({*unread_weights(first.source), *search.faults})):
        return verdict
    verdict = verdict.amend(
        f"These files were not read: {listing(unread)}.", *list(search.faults.values())[:1]
    )
    # A user who chose a model asked about that alone, and not about the whole source.
    chosen = (options.subfolder, options.gguf_file) != (None, None)
    if not search.faults and (chosen or not any(map(may_be_the_model, unread))):
        return verdict
    how = "--gguf-file NAME" if first.kind == "gguf" else f"--subfolder {first.subfolder or '.'!r:.100}"
    way_out = "" if search.faults else f" For a verdict on what was read alone, give {how}."
    return verdict.amend(f"They may hold another model.{way_out}", conclusive=False)
