"""The processes that run one model together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import distributed
from torch.distributed.tensor import DTensor

from pree_hf.errors import PreeError

Value = TypeVar("Value")


class Ranks:
    def __init__(self, model: torch.nn.Module) -> None:
        self.first = not (
            distributed.is_available() and distributed.is_initialized() and distributed.get_rank()
        )
        self.share_model = any(isinstance(weight, DTensor) for weight in model.parameters())

    def from_first(self, value: Value) -> Value:
        """The first rank's value, on every rank that shares the model."""
        box = [value]
        if self.share_model:
            distributed.broadcast_object_list(box, src=0)
        return box[0]

    def all_agree(self, vote: bool) -> bool:
        votes = [vote]
        if self.share_model:
            votes *= distributed.get_world_size()
            distributed.all_gather_object(votes, vote)
        return all(votes)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the first rank fails in this block, so do the others, which would otherwise wait for it."""
        failure: list[PreeError | None] = [None]
        try:
            yield
        except Exception as error:
            failure[0] = (
                error if isinstance(error, PreeError) else PreeError("The first rank failed to save.")
            )
            raise
        finally:
            if self.share_model:
                distributed.broadcast_object_list(failure, src=0)
        if failure[0]:
            raise failure[0]
