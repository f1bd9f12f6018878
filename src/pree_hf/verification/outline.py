"""Sizing up a suspect before loading it, since loading builds whatever its config declares."""

import copy
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from pree_hf.errors import ModelError
from pree_hf.models.loading import auto_class_for
from pree_hf.verification.isolation import run_isolated

_SECONDS = 90.0


def refuse_endless(configure: Callable[[], PreTrainedConfig], adapter: Path | None) -> None:
    """Rehearse in a child process all that loading does with the settings."""
    peft = import_module("peft") if adapter else None

    def ends() -> bool:
        try:
            model = _outline(configure())
            if peft:
                peft.get_peft_model(
                    model, peft.PeftConfig.from_pretrained(str(adapter)), low_cpu_mem_usage=True
                )
        except Exception as error:
            # Loading meets any other fault again, and explains it.
            return not isinstance(error, MemoryError)
        return True

    if not run_isolated(ends, _SECONDS):
        raise ModelError("Its config declares a huge model: even its outline takes too much time and memory.")


def refuse_oversized(config: PreTrainedConfig, most_weights: int) -> None:
    model = _outline(config)
    weights = sum(weight.numel() for weight in model.parameters())
    if weights > most_weights:
        raise ModelError(
            f"Its config declares {weights:,} weights, but its files are truncated or too small."
        )
    if sum(buffer.numel() for buffer in model.buffers()) > max(weights, 2**28):
        raise ModelError("Its config declares a huge model: its buffers would be larger than its weights.")


def _outline(config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        return auto_class_for(config, "It").from_config(copy.deepcopy(config), trust_remote_code=False)
