"""A GGUF suspect in transformers, which unpacks all its weights and knows fewer architectures."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, GgufConfig, PreTrainedConfig, PreTrainedModel
from transformers.integrations.gguf import GGUF_CONFIG_ARCHS
from transformers.modeling_gguf_pytorch_utils import GGUF_SUPPORTED_ARCHITECTURES

from pree_hf.errors import ModelError
from pree_hf.keys.keyset import KeySet
from pree_hf.models import loading
from pree_hf.models.checkpoints import Checkpoint
from pree_hf.models.main_memory import free_main_memory
from pree_hf.models.precision import fast_arithmetic
from pree_hf.suspects.base import SuspectOptions
from pree_hf.suspects.local import staging
from pree_hf.suspects.local.loading import refuse_endless, refuse_oversized
from pree_hf.suspects.local.untrusted import CheckpointSuspect
from pree_hf.tensors.gguf import read_headers
from pree_hf.tensors.gguf_header import Header
from pree_hf.tensors.gguf_joining import join_parts
from pree_hf.tensors.libraries import optional_library

_WEIGHTS_PER_BYTE = 8
_SCALING = re.compile(r".*\.rope\.(scaling\.(attn_)?factor|scale_linear)")
_FLOAT32 = 0


class UnpackedSuspect(CheckpointSuspect):
    # How transformers departs from the file. That cannot cause a match, but may hide one.
    inexact: str | None = None

    def why_unreached(self, keys: KeySet) -> str | None:
        return self.inexact or super().why_unreached(keys)


@contextmanager
def open_unpacked(
    checkpoint: Checkpoint, scratch: Path, options: SuspectOptions, remedy: str
) -> Iterator[UnpackedSuspect]:
    """`remedy` ends each message on what only llama.cpp can do."""
    with loading.explain_loading("It"), loading.without_transformers_bars():
        suspect = _open(checkpoint, scratch, options, remedy)
    try:
        with fast_arithmetic(suspect.model, exact=True):
            yield suspect
    finally:
        # Or the caller's variable would hold this model while the next one loads.
        del suspect.model


def _open(checkpoint: Checkpoint, scratch: Path, options: SuspectOptions, remedy: str) -> UnpackedSuspect:
    # The headers tell what cannot be run, before gigabytes are fetched.
    headers = read_headers(checkpoint)
    _require_architecture(str(headers[0].settings.get("general.architecture")), remedy)
    dtype = _dtype_for(sum(math.prod(one.shape) for header in headers for one in header.entries), remedy)
    optional_library("gguf")
    staging.stage_files(checkpoint, checkpoint.weight_files(), scratch)
    path = scratch / checkpoint.filename
    if len(headers) > 1:
        join_parts(read_headers(checkpoint), path := scratch / "joined.gguf")

    settings = PreTrainedConfig.get_config_dict(scratch, gguf_file=path.name)[0]
    loading.refuse_unknown_architecture(settings, "It")
    cleaned = staging.clean(settings)
    refuse_endless(lambda: AutoConfig.for_model(**cleaned), None)
    config = AutoConfig.for_model(**cleaned)
    refuse_oversized(config, _WEIGHTS_PER_BYTE * path.stat().st_size)
    try:
        with loading.explain_loading("Its tokenizer"):
            tokenizer = options.tokenizer or loading.load_tokenizer(scratch, gguf_file=path.name)
    except ModelError as error:
        tokenizer = ModelError(str(error))
    auto_class = loading.auto_class_for(config, "It")
    try:
        with loading.explain_loading("It"):
            model = loading.load_whole(
                auto_class,
                scratch,
                "It",
                config=config,
                gguf_file=path.name,
                dtype=dtype,
                quantization_config=GgufConfig(dequantize=True),
                generation_config=GenerationConfig(),
                device_map=options.device_map or "auto",
            )
    except ModelError as error:
        # It may be sound, and only laid out by a newer converter.
        raise ModelError(f"{error} That is what transformers says. {remedy}") from None
    _scale_frequencies(model, headers)
    suspect = UnpackedSuspect(model, tokenizer)
    declared = {value for name, value in headers[0].settings.items() if _SCALING.fullmatch(name)}
    if not declared <= {0, 1, *_factors(getattr(config, "rope_parameters", None) or {})}:
        suspect.inexact = (
            f"It does not answer the keys in transformers, which drops its RoPE scaling. {remedy}"
        )
    return suspect


def _require_architecture(name: str, remedy: str) -> None:
    known = {re.sub("[-_]", "", one) for one in (*GGUF_SUPPORTED_ARCHITECTURES, *GGUF_CONFIG_ARCHS)}
    if re.sub("[-_]", "", name) not in known:
        raise ModelError(f"transformers cannot run a GGUF file of the architecture {name!r:.60}. {remedy}")


def _dtype_for(weights: int, remedy: str) -> torch.dtype:
    """All weights pass through main memory. float32 is exact and, on most CPUs, several times faster."""
    free = free_main_memory()
    if 2 * weights > free:
        raise ModelError(f"Unpacked, it takes {2 * weights / 1e9:,.1f} GB, more than is free. {remedy}")
    return (
        torch.float32 if 4 * weights < free / 2 and not torch.accelerator.is_available() else torch.bfloat16
    )


def _scale_frequencies(model: PreTrainedModel, headers: Sequence[Header]) -> None:
    """Llama 3's RoPE scaling is a tensor of divisors, which transformers passes over."""
    if (frequencies := getattr(getattr(model.base_model, "rotary_emb", None), "inv_freq", None)) is None:
        return
    for header in headers:
        for entry in header.entries:
            if entry[:3] == ("rope_freqs.weight", tuple(frequencies.shape), _FLOAT32):
                data = bytearray(header.file.read(entry.offset, 4 * len(frequencies)))
                frequencies /= torch.frombuffer(data, dtype=torch.float32).to(frequencies.device)


def _factors(rope: dict[str, Any]) -> list[Any]:
    """A config has one set of parameters, or one for each type of layer."""
    return [one.get("factor") for one in (rope, *rope.values()) if isinstance(one, dict)]
