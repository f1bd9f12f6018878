"""Running a GGUF model in llama.cpp, which leaves its weights packed."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from pree_hf.models.forward import Finished, Result, Tokens, mean_loss
from pree_hf.models.main_memory import free_main_memory
from pree_hf.models.tokens import shared_length
from pree_hf.suspects.local.gguf.child import SEQUENCES, TOKENS_AT_ONCE, USUAL_CELLS
from pree_hf.suspects.local.gguf.process import Process
from pree_hf.suspects.local.runner import Runner

# A request has this long, and the time for a slow disk to read the weights and a slow core to apply them.
_SECONDS = 60.0
_BYTES_READ_A_SECOND, _BYTES_APPLIED_A_SECOND = 2e7, 1e9

# A sequence, a position in it, a token, and whether the logits after it are wanted.
_Input = tuple[int, int, int, bool]


class LlamaCppRunner(Runner):
    def __init__(self, process: Process, paths: Sequence[Path], gpu: bool) -> None:
        self._process, self._paths, self.name = process, paths, paths[0].name
        self._bytes = sum(path.stat().st_size for path in paths)
        options = list(map(str, paths)), torch.get_num_threads(), gpu, free_main_memory()
        facts = process.request(self._seconds(), "load", *options)
        self.rows, self.context, self._size = facts["rows"], facts["context"], facts["size"]
        # Whether llama.cpp puts the start token before a text.
        self.adds_start: bool = facts["adds_start"]

    def greedy(self, sequences: Sequence[Tokens], steps: int, finished: Finished) -> list[list[int]]:
        chosen: list[list[int]] = [[] for _ in sequences]
        for batch, logits in self._begun(sequences, steps):
            going = list(enumerate(batch, 1))
            while going:
                if logits.isnan().any():
                    raise FloatingPointError("the model's output is not a number")
                inputs = []
                for (sequence, index), token in zip(going, logits.argmax(-1).tolist(), strict=True):
                    chosen[index].append(token)
                    length = len(sequences[index]) + len(chosen[index])
                    if (
                        len(chosen[index]) < steps
                        and length <= self.context
                        and not finished(index, chosen[index])
                    ):
                        inputs.append((sequence, length - 1, token, True))
                going, logits = (
                    [(sequence, batch[sequence - 1]) for sequence, *_ in inputs],
                    self._decode(inputs),
                )
        return chosen

    def next_logits(
        self, sequences: Sequence[Tokens], read: Callable[[int, torch.Tensor], Result]
    ) -> list[Result]:
        found: dict[int, Result] = {}
        for batch, logits in self._begun(sequences, 0):
            found.update(zip(batch, map(read, batch, logits), strict=True))
        return [found[index] for index in range(len(sequences))]

    def loss(self, tokens: Tokens) -> float:
        self._process.request(self._seconds(), "clear", len(tokens))
        return float(mean_loss(self._decode([(0, *one, True) for one in enumerate(tokens)]), tokens))

    def size(self) -> int:
        return self._size

    def digest(self) -> str:
        whole = hashlib.sha256()
        for path in self._paths:
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        return whole.hexdigest()

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        return self._process.request(_SECONDS, "tokenize", texts)

    def _begun(self, sequences: Sequence[Tokens], steps: int) -> Iterator[tuple[list[int], torch.Tensor]]:
        """Batches of indices, which are in the cache as sequences 1 and up, with the logits after each."""
        if not sequences:
            return
        # What all begin with, such as a template's system prompt, is run once.
        shared = min(min(shared_length(sequences[0], one), len(one) - 1) for one in sequences)
        longest = max(map(len, sequences)) - shared + steps
        cells = max(USUAL_CELLS, shared + 4 * longest)
        self._process.request(self._seconds(), "clear", cells)
        self._decode([(0, *one, False) for one in enumerate(sequences[0][:shared])])
        size = min(SEQUENCES, (cells - shared) // longest)
        for start in range(0, len(sequences), size):
            batch = list(range(len(sequences))[start : start + size])
            self._process.request(self._seconds(), "branch", len(batch))
            inputs = [
                (sequence, position, sequences[index][position], position == len(sequences[index]) - 1)
                for sequence, index in enumerate(batch, 1)
                for position in range(shared, len(sequences[index]))
            ]
            yield batch, self._decode(inputs)

    def _decode(self, inputs: Sequence[_Input]) -> torch.Tensor:
        data = bytearray()
        for start in range(0, len(inputs), TOKENS_AT_ONCE):
            some = inputs[start : start + TOKENS_AT_ONCE]
            data += self._process.request(self._seconds(len(some)), "decode", some)
        return (torch.frombuffer(data, dtype=torch.float32) if data else torch.zeros(0)).view(-1, self.rows)

    def _seconds(self, tokens: int = 0) -> float:
        return _SECONDS + self._bytes * (1 / _BYTES_READ_A_SECOND + tokens / _BYTES_APPLIED_A_SECOND)
