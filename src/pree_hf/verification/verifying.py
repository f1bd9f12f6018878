"""`verify`: does a model, a folder, a GGUF file or a Hub repo carry a fingerprint?"""

import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.errors import InputError, KeysError, ModelError, listing
from pree_hf.keys.keyring import Keyring
from pree_hf.keys.keyset import KeySet, KeysLike, as_key_set
from pree_hf.models.arithmetic import fast_arithmetic
from pree_hf.models.download import Source, locate
from pree_hf.models.download_plan import Checkpoint, find_checkpoints
from pree_hf.models.loading import inner_model, refuse_non_causal, tokenizer_of
from pree_hf.verification.adapters import judge_with_and_without_adapter
from pree_hf.verification.guarded import GuardedSuspect
from pree_hf.verification.judging import strongest
from pree_hf.verification.opening import (
    Location,
    Opened,
    open_checkpoint,
    open_tokenizer,
    without_hub_kernels,
)
from pree_hf.verification.verdict import Verdict

# A source with more models than this is not downloaded whole without being asked.
MAX_CHECKPOINTS = 4
# Below this many weights outside the embeddings, a sound model may know no English.
_FLUENT_FROM = 30_000_000
_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".onnx", ".h5", ".msgpack", ".tflite", ".00.pth")


def verify(
    suspect: PreTrainedModel | Location,
    keys: KeysLike | Sequence[KeySet] | None = None,
    *,
    tokenizer: PreTrainedTokenizerBase | Location | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    gguf_file: str | None = None,
    base: Location | None = None,
    device_map: Any = None,
    progress: bool = False,
) -> Verdict:
    """Ask a suspect the keys, and weigh its answers. What could not be checked raises a `PreeError`.

    `keys` is a key set, a key file, (trigger, target) pairs or a list of key sets. By default, the keyring.
    """
    key_sets = key_sets_to_try(keys)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = open_tokenizer(tokenizer)
    if not isinstance(suspect, str | os.PathLike):
        if any(option is not None for option in (revision, subfolder, gguf_file, base, device_map)):
            raise InputError("A model in memory takes no revision, subfolder, gguf_file, base or device_map.")
        return _verify_model(suspect, tokenizer, key_sets, progress)

    source, checkpoints = _choose(suspect, revision, subfolder, gguf_file)
    tried = checkpoints if len(checkpoints) <= MAX_CHECKPOINTS else checkpoints[:1]
    verdicts, faults = [], []
    for checkpoint in tried:
        try:
            with without_hub_kernels(), open_checkpoint(checkpoint, tokenizer, base, device_map) as opened:
                verdict = _verify_opened(opened, key_sets, len(tried), progress)
            del opened
        except ModelError as error:
            faults.append(f"{checkpoint} could not be checked. {error}")
            continue
        verdict = verdict.amend(suspect=os.fspath(suspect), commit=source.commit, checkpoint=checkpoint.path)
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


def key_sets_to_try(keys: Any) -> list[KeySet]:
    if keys is None:
        if key_sets := Keyring().key_sets():
            return key_sets
        raise KeysError("The keyring is empty. Give a key file with --keys, or run `pree-hf keys import`.")
    several = isinstance(keys, list | tuple) and keys and all(isinstance(item, KeySet) for item in keys)
    return list(keys) if several else [as_key_set(keys)]


def _verify_model(model: Any, tokenizer: Any, key_sets: list[KeySet], progress: bool) -> Verdict:
    model = inner_model(model)
    refuse_non_causal(model)
    suspect = GuardedSuspect(model, tokenizer_of(model) if tokenizer is None else tokenizer)
    with fast_arithmetic(model, exact=True), _without_repacking(model):
        verdict = judge_with_and_without_adapter(suspect, key_sets, 1, progress)
    return verdict.amend(suspect=str(model.name_or_path or type(model).__name__))


def _verify_opened(opened: Opened, key_sets: list[KeySet], tries: int, progress: bool) -> Verdict:
    model = inner_model(opened.model)
    suspect = GuardedSuspect(model, opened.tokenizer)
    with fast_arithmetic(model, exact=True):
        verdict = judge_with_and_without_adapter(suspect, key_sets, tries, progress)
        large = model.num_parameters(exclude_embeddings=True) >= _FLUENT_FROM
        if not verdict and (large or opened.declares_code) and not suspect.is_fluent():
            cause = "needs its remote code, which is never run" if opened.declares_code else "is damaged"
            raise ModelError(
                f"It writes gibberish, so it {cause}, or its tokenizer does not fit. "
                "Give the original with --tokenizer."
            )
    if not (base := opened.base):
        return verdict
    notes = [] if base.commit else [f"Its base was read from the folder {base.name} on this computer."]
    return verdict.amend(*notes, base=base.name, base_commit=base.commit)


def _choose(
    suspect: Location, revision: str | None, subfolder: str | None, gguf_file: str | None
) -> tuple[Source, list[Checkpoint]]:
    path = Path(suspect).expanduser()
    if path.suffix.lower() == ".gguf" and path.is_file():
        source = Source(str(path.parent), frozenset([path.name]), path.absolute().parent)
    else:
        source = locate(suspect, revision)
    chosen = found = find_checkpoints(source)
    if gguf_file is not None:
        chosen = [
            one for one in found if one.path == posixpath.normpath(posixpath.join(subfolder or "", gguf_file))
        ]
    elif subfolder is not None:
        chosen = [one for one in found if (one.subfolder or ".") == posixpath.normpath(subfolder)]
        chosen = [one for one in chosen if one.kind != "gguf"] or chosen
    else:
        # llama.cpp keeps a vision tower in a GGUF file of its own.
        chosen = [one for one in found if not one.filename.startswith("mmproj")] or found
    if not chosen:
        raise ModelError(f"{source.name} has no such model. It holds {listing([one.path for one in found])}.")
    return source, chosen


@contextmanager
def _without_repacking(model: PreTrainedModel) -> Iterator[None]:
    """On some CPUs bitsandbytes repacks 4-bit weights in eval mode, which corrupts later gradients."""
    layers: list[Any] = [
        layer for layer in model.modules() if getattr(layer, "support_avx512bf16_for_cpu", False)
    ]
    try:
        for layer in layers:
            layer.support_avx512bf16_for_cpu = False
        yield
    finally:
        for layer in layers:
            layer.support_avx512bf16_for_cpu = True
