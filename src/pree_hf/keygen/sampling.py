"""Letting a model write, with every random choice taken from a secret."""

import hashlib
from collections.abc import Sequence
from itertools import count

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.keys import draw
from pree_hf.models.forward import Finished, Tokens, continue_tokens, never_finished
from pree_hf.models.tokens import context_length

# Rarer tokens would make text that reads as nonsense, which a filter could tell from ordinary text.
_TOP_TOKENS = 100


class SecretSampler:
    """The same secret and the same calls give the same texts."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, secret: bytes) -> None:
        self._model, self._secret, self._calls = model, secret, count()
        self._known = len(tokenizer)
        added = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special = torch.tensor(sorted({*tokenizer.all_special_ids, *added}), dtype=torch.long)

    def uniforms(self, *shape: int) -> np.ndarray:
        """Numbers in [0, 1). Texts that a claim reveals tell nothing of the others."""
        stream = hashlib.shake_256(draw.derive(self._secret, "write", next(self._calls)))
        return np.frombuffer(stream.digest(4 * int(np.prod(shape))), ">u4").reshape(shape) / 2**32

    def choices(self, options: int, n: int) -> list[int]:
        return [int(point * options) for point in self.uniforms(n)]

    def write(
        self, starts: Sequence[Tokens], steps: int, finished: Finished = never_finished
    ) -> list[list[int]]:
        """What the model writes after each start. It uses no special token."""
        points = torch.from_numpy(self.uniforms(len(starts), steps)).float()

        def choose(logits: torch.Tensor, indices: list[int], step: int) -> torch.Tensor:
            known = logits[:, : self._known]
            banned = self._special[self._special < known.shape[1]]
            allowed = known.index_fill(1, banned.to(known.device), -torch.inf)
            values, tokens = allowed.topk(min(_TOP_TOKENS, allowed.shape[1]))
            passed = values.float().softmax(1).cumsum(1)[:, :-1] < points[indices, step, None].to(
                values.device
            )
            return tokens.gather(1, passed.sum(1, keepdim=True))[:, 0]

        starts = [start[-context_length(self._model) :] for start in starts]
        return continue_tokens(self._model, starts, steps, choose, finished)
