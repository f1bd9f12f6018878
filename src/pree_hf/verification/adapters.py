"""Judging a model together with its adapter and without it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

from pree_hf.errors import ModelError
from pree_hf.keys.keyset import KeySet
from pree_hf.models.digest import identify_weights
from pree_hf.suspects.local.model import LocalSuspect
from pree_hf.verification.candidates import leading
from pree_hf.verification.judging import judge
from pree_hf.verification.verdict import Verdict


def judge_with_and_without_adapter(
    suspect: LocalSuspect, key_sets: Sequence[KeySet], tries: int, progress: bool
) -> Verdict:
    ask = partial(judge, suspect, progress=progress, weights=cache(partial(identify_weights, suspect.model)))
    if not (layers := _active_layers(suspect.model)):
        return ask(key_sets, tries)
    whole = ask(key_sets, 2 * tries)
    with _disabled(layers, suspect.model):
        if not whole:
            if base := ask(key_sets, 2 * tries):
                return base.amend(
                    "The match comes from its base alone: the adapter hides it.", from_base=True
                )
            return base if whole.conclusive and not base.conclusive else whole
        matched = [next(keys for keys in key_sets if keys.id == whole.key_set)]
        with suppress(ModelError):
            if ask(matched, 2 * tries * len(leading(key_sets))):
                return whole.amend("The match comes from its base, which matches alone.", from_base=True)
            return whole.amend(
                "The match comes from the adapter: its base alone does not match.", from_base=False
            )
    return whole.amend("Its base could not be checked alone.")


def _active_layers(model: Any) -> list[Any]:
    if not hasattr(model, "peft_config"):
        return []
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    layers = [
        layer for layer in model.modules() if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper)
    ]
    # Disabling a merged adapter would unmerge it, and so change the caller's weights.
    if any(getattr(layer, "merged", False) for layer in layers):
        return []
    return [layer for layer in layers if not layer.disable_adapters]


@contextmanager
def _disabled(layers: list[Any], model: Any) -> Iterator[None]:
    trainable = {weight: weight.requires_grad for weight in model.parameters()}
    try:
        for layer in layers:
            layer.enable_adapters(False)
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
        for weight, flag in trainable.items():
            weight.requires_grad_(flag)
