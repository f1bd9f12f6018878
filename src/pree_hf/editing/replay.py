"""What the solver needs of a model: to run the last tokens of the same sequences again and again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from pree_hf.models.forward import Result, in_batches
from pree_hf.models.layers import Change, Decoder, Trace


class Replay(ABC):
    """Sequences are numbered in the order in which they were given."""

    # How many sequences one call of `run` should have, and how many tokens they should hold in all.
    rows_at_once = 1024
    tokens_at_once: int

    def __init__(self, decoder: Decoder, sequences: Sequence[Sequence[int]]) -> None:
        self.decoder, self.sequences = decoder, list(sequences)

    def in_batches(
        self, indices: Iterable[int], work: Callable[[list[int]], Result], rows: int | None = None
    ) -> Iterator[Result]:
        """Call `work` on places within `indices`, as many at a time as suit one call of `run`."""
        lengths = [len(self.sequences[index]) for index in indices]
        rows = min(rows or self.rows_at_once, self.rows_at_once)
        return in_batches(lengths, work, self.decoder.device, rows=rows, tokens=self.tokens_at_once)

    @abstractmethod
    def activations(self, indices: Sequence[int]) -> list[torch.Tensor]:
        """For each projection, its input at the last token of these sequences."""

    @abstractmethod
    def keep_last_tokens_only(self) -> None:
        """Free all that only `activations` needs."""

    @abstractmethod
    def extend(self, sequences: Sequence[Sequence[int]]) -> None:
        """Add more sequences, after which `activations` is not called again."""

    @abstractmethod
    def run(self, indices: Sequence[int], change: Change | None = None) -> tuple[torch.Tensor, Trace]:
        """The logits after these sequences, and a trace with one row for each, at its last token.

        `change` gets those rows of each projection's input. The trace has gradients if they are enabled.
        """
