"""What runs a model at hand on token ids."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import torch
from transformers import PreTrainedModel

from pree_hf.models.digest import identify_weights
from pree_hf.models.forward import Finished, Result, Tokens, greedy, mean_loss, read_logits, read_next_logits
from pree_hf.models.precision import precisely
from pree_hf.models.tokens import context_length


class Runner(ABC):
    """The model has `rows` tokens, and takes `context` of them in a sequence."""

    name: str
    rows: int
    context: int

    @abstractmethod
    def greedy(self, sequences: Sequence[Tokens], steps: int, finished: Finished) -> list[list[int]]:
        """Continue each sequence for `steps` tokens, or until it is `finished` or the context ends."""

    @abstractmethod
    def next_logits(
        self, sequences: Sequence[Tokens], read: Callable[[int, torch.Tensor], Result]
    ) -> list[Result]:
        """`read(index, logits)` for each sequence, with the float32 logits of the token after it."""

    @abstractmethod
    def loss(self, tokens: Tokens) -> float:
        """The cross-entropy of a text's own tokens, all but the first."""

    @abstractmethod
    def size(self) -> int:
        """How many weights it has outside its embeddings."""

    @abstractmethod
    def digest(self) -> str:
        """By which a ledger knows these weights again."""


class TorchRunner(Runner):
    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self.name = model, str(model.name_or_path or type(model).__name__)
        self.rows, self.context = model.get_input_embeddings().weight.shape[0], context_length(model)

    def greedy(self, sequences: Sequence[Tokens], steps: int, finished: Finished) -> list[list[int]]:
        return greedy(self._model, sequences, steps, finished)

    def next_logits(
        self, sequences: Sequence[Tokens], read: Callable[[int, torch.Tensor], Result]
    ) -> list[Result]:
        return precisely(self._model, partial(read_next_logits, self._model, sequences, read))

    def loss(self, tokens: Tokens) -> float:
        return float(read_logits([self._model], [tokens], lambda _, logits: mean_loss(logits, tokens))[0])

    def size(self) -> int:
        return self._model.num_parameters(exclude_embeddings=True)

    def digest(self) -> str:
        return identify_weights(self._model)
