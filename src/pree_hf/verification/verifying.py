"""`verify`: does a model, a folder, a GGUF file, a Hub repo or an endpoint carry a fingerprint?"""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.errors import ModelError, listing
from pree_hf.keys.keyset import KeySet, KeysLike
from pree_hf.progress import working
from pree_hf.storage import Location
from pree_hf.suspects.endpoint.address import is_url
from pree_hf.suspects.local.checkpoints import Variant, may_be_the_model, unread_weights
from pree_hf.suspects.resolve import Witnesses, witnesses
from pree_hf.verification.candidates import gather, leading, licensees_of, one_model
from pree_hf.verification.judging import most_telling
from pree_hf.verification.sequential import default_budget
from pree_hf.verification.unedited import examined_on
from pree_hf.verification.verdict import Verdict

# A source with more models than this is not downloaded whole without being asked.
MAX_CHECKPOINTS = 4


def verify(
    suspect: PreTrainedModel | Location,
    keys: KeysLike | Sequence[KeySet] | None = None,
    *,
    key_set: str | Sequence[str] | None = None,
    licensees: bool = True,
    unedited: PreTrainedModel | Location | None = None,
    tokenizer: PreTrainedTokenizerBase | Location | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    gguf_file: str | None = None,
    base: Location | None = None,
    device_map: Any = None,
    model: str | None = None,
    budget: int | None = None,
    timeout: float | None = None,
    progress: bool = False,
) -> Verdict:
    """Ask a suspect the keys, and weigh its answers. What could not be checked raises a `PreeError`.

    `keys` is a key set, a key file, (trigger, target) pairs or a list of key sets. By default, the keyring.
    `key_set` chooses among them by one id or several. After a match, the `licensees` are asked too.
    `unedited` is the model before the edit, for keys that the editor did not record in this keyring.
    `model`, `budget` and `timeout` are for a URL: the name that it serves, the most queries, and seconds.
    """
    with working("Checking the suspect", progress):
        key_sets = gather(keys, key_set, licensees)
        if unedited is not None:
            key_sets = examined_on(unedited, key_sets, tokenizer, device_map)
        if is_url(suspect):
            # Before anything is sent.
            named = [one_model([keys]) for keys in leading(key_sets)] if key_set else [one_model(key_sets)]
            licensed = [one for keys in named if licensees for one in licensees_of(keys, key_sets)]
            key_sets = [*named, *licensed]
            budget = default_budget(len(licensed)) * len(named) if budget is None else budget
        found = witnesses(
            suspect,
            tokenizer=tokenizer,
            revision=revision,
            subfolder=subfolder,
            gguf_file=gguf_file,
            base=base,
            device_map=device_map,
            model=model,
            budget=budget,
            timeout=timeout,
        )
        if found.checkpoints:
            return _verify_checkpoints(
                found, key_sets, progress, chosen=(subfolder, gguf_file) != (None, None)
            )
        with found[0] as witness:
            return witness.judge(key_sets, progress=progress)


def _verify_checkpoints(found: Witnesses, key_sets: list[KeySet], progress: bool, chosen: bool) -> Verdict:
    """With `chosen`, the user asked about these models alone, and not about the whole source."""
    checkpoints, source = found.checkpoints, found.checkpoints[0].source
    tried = checkpoints if len(checkpoints) <= MAX_CHECKPOINTS else checkpoints[:1]
    verdicts, faults, failed = [], [], []
    for checkpoint, unopened in zip(tried, found, strict=False):
        try:
            with unopened as witness:
                verdict = witness.judge(key_sets, len(tried), progress)
        except ModelError as error:
            faults.append(f"{checkpoint} could not be checked. {error}")
            failed.append(checkpoint)
            continue
        if verdict:
            return verdict.amend(f"The match is in {checkpoint.path}.") if len(checkpoints) > 1 else verdict
        verdicts.append(verdict)
    # A file that only has the name of a variant is like any other that cannot be read.
    if faults and not (verdicts and all(isinstance(one, Variant) for one in failed)):
        raise ModelError(faults[0])
    if len(tried) < len(checkpoints):
        raise ModelError(
            f"{source.name} holds {len(checkpoints)} models, and the first, {tried[0].path}, is no match. "
            f"Choose with --subfolder or --gguf-file among {listing([one.path for one in checkpoints])}."
        )
    verdict = most_telling(verdicts)
    if not (unread := sorted({*unread_weights(source), *(one.path for one in failed)})):
        return verdict
    verdict = verdict.amend(f"These files were not read: {listing(unread)}.", *faults[:1])
    if not failed and (chosen or not any(map(may_be_the_model, unread))):
        return verdict
    how = "--gguf-file NAME" if tried[0].kind == "gguf" else f"--subfolder {tried[0].subfolder or '.'!r:.100}"
    way_out = "" if failed else f" For a verdict on what was read alone, give {how}."
    return verdict.amend(f"They may hold another model.{way_out}", conclusive=False)
