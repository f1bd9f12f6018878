"""`verify`: does a model, a folder, a GGUF file, a Hub repo or an endpoint carry a fingerprint?"""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.errors import ModelError, listing
from pree_hf.keys.keyset import KeySet, KeysLike
from pree_hf.storage import Location
from pree_hf.verification.address import is_url
from pree_hf.verification.choosing import gather, licensees_of, one_model
from pree_hf.verification.judging import strongest
from pree_hf.verification.questioning import default_budget
from pree_hf.verification.verdict import Verdict
from pree_hf.verification.witness import Witnesses, witnesses

# A source with more models than this is not downloaded whole without being asked.
MAX_CHECKPOINTS = 4
_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".onnx", ".h5", ".msgpack", ".tflite", ".00.pth")


def verify(
    suspect: PreTrainedModel | Location,
    keys: KeysLike | Sequence[KeySet] | None = None,
    *,
    key_set: str | Sequence[str] | None = None,
    licensees: bool = True,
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
    `model`, `budget` and `timeout` are for a URL: the name that it serves, the most queries, and seconds.
    """
    key_sets = gather(keys, key_set, licensees)
    if is_url(suspect):
        # Before anything is sent.
        first = one_model(key_sets)
        key_sets = [first, *(licensees_of(first, key_sets) if licensees else ())]
        budget = default_budget(len(key_sets) - 1) if budget is None else budget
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
        return _verify_checkpoints(found, key_sets, progress)
    with found[0] as witness:
        return witness.judge(key_sets, progress=progress)


def _verify_checkpoints(found: Witnesses, key_sets: list[KeySet], progress: bool) -> Verdict:
    checkpoints, source = found.checkpoints, found.checkpoints[0].source
    tried = checkpoints if len(checkpoints) <= MAX_CHECKPOINTS else checkpoints[:1]
    verdicts, faults = [], []
    for checkpoint, unopened in zip(tried, found, strict=False):
        try:
            with unopened as witness:
                verdict = witness.judge(key_sets, len(tried), progress)
        except ModelError as error:
            faults.append(f"{checkpoint} could not be checked. {error}")
            continue
        if verdict:
            return verdict.amend(f"The match is in {checkpoint.path}.") if len(checkpoints) > 1 else verdict
        verdicts.append(verdict)
    if faults:
        raise ModelError(faults[0])
    if len(tried) < len(checkpoints):
        raise ModelError(
            f"{source.name} holds {len(checkpoints)} models, and the first, {tried[0].path}, is no match. "
            f"Choose with --subfolder or --gguf-file among {listing([one.path for one in checkpoints])}."
        )
    unread = sorted(name for name in source.files - source.fetched if name.endswith(_WEIGHT_SUFFIXES))
    return strongest(verdicts).amend(*([f"These files were not read: {listing(unread)}."] if unread else []))
