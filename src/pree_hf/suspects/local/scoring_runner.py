"""Decoding that keeps the logits of each first token, so that ranks take no pass of their own."""

from collections.abc import Callable, Sequence

import torch
from transformers import PreTrainedModel

from pree_hf.models.forward import Finished, Tokens, continue_tokens
from pree_hf.models.precision import can_widen
from pree_hf.suspects.local.runner import TorchRunner

# From a sequence's index and the float32 logits of the token after it, those of the words of its pool.
ReadPool = Callable[[int, torch.Tensor], list[float]]


def decodes_precisely(model: object) -> bool:
    """Whether a pass for the logits alone would be no more precise than decoding is."""
    return isinstance(model, PreTrainedModel) and (model.dtype == torch.float32 or not can_widen(model))


class ScoringRunner(TorchRunner):
    def __init__(self, model: PreTrainedModel, read: ReadPool) -> None:
        super().__init__(model)
        self._read = read
        self.scores: dict[int, list[float]] = {}

    def greedy(self, sequences: Sequence[Tokens], steps: int, finished: Finished) -> list[list[int]]:
        def choose(logits: torch.Tensor, indices: list[int], step: int) -> torch.Tensor:
            if not step:
                self.scores.update(zip(indices, map(self._read, indices, logits.float()), strict=True))
            return logits.argmax(-1)

        return continue_tokens(self._model, sequences, steps, choose, finished)
