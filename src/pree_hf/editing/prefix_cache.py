"""Running many texts once, so that their last tokens can be run again cheaply.

Texts that begin alike share that work. Afterwards, a last token passes through the edited layers only, and
attends to the keys and values stored here.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from transformers import Cache, DynamicLayer

from pree_hf.editing.replay import Replay
from pree_hf.models.forward import in_batches, pad_left, pad_right, padded_logits
from pree_hf.models.layers import Change, Decoder, Trace, skipped
from pree_hf.models.precision import attention_for_backward

# In a batch of last tokens, each brings a copy of the keys and values before it, for every head.
_COPIED_BYTES, _MOST_TOKENS = 2**29, 12288
# Sharing fewer tokens than this saves less than the extra, smaller batches cost.
_SHORTEST_SHARED = 4


def replayed_tokens(decoder: Decoder) -> tuple[int, int]:
    """How many tokens of context a batch of last tokens has, and the bytes that each takes."""
    # A CPU's attention keeps them in float32 for the backward pass.
    size = 4 if decoder.device.type == "cpu" else 2
    each = (
        2 * size * decoder.model.config.get_text_config().hidden_size * (len(decoder.layers) - decoder.first)
    )
    return min(_MOST_TOKENS, _COPIED_BYTES // each), each


class Prefill(Replay):
    """Each distinct token of the sequences has a slot. Slot 0 is padding."""

    def __init__(self, decoder: Decoder, sequences: Sequence[Sequence[int]]) -> None:
        super().__init__(decoder, sequences)
        self.slots, self._starts, waves = _assign_slots(sequences)
        self._size = 1 + max(max(slots) for slots in self.slots)
        self._endings = {slot: row for row, slot in enumerate({slots[-1] for slots in self.slots})}
        self._stored: dict[tuple[str, int], torch.Tensor] = {}
        self._layers_return_tuples = False
        self.tokens_at_once, _ = replayed_tokens(decoder)
        # Below the edit, keys and values are kept only of the tokens that a later sequence goes on from.
        later = (index for wave in waves[1:] for index in wave)
        shared = sorted({0, *(slot for index in later for slot in self.slots[index][: self._starts[index]])})
        self._shared, self._shared_size = torch.zeros(self._size, dtype=torch.long), len(shared)
        self._shared[shared] = torch.arange(len(shared))
        # Those of a large model that computes in float32 are kept in the half precision of its weights.
        self._dtype = decoder.projections[0].dtype
        lengths = [len(tokens) - start for tokens, start in zip(sequences, self._starts, strict=True)]
        for wave in waves:
            list(in_batches(lengths, self._run, decoder.device, among=wave))

    def activations(self, indices: Sequence[int]) -> list[torch.Tensor]:
        last = [self._endings[self.slots[index][-1]] for index in indices]
        return [self._stored["activations", p][last] for p in range(len(self.decoder.projections))]

    def keep_last_tokens_only(self) -> None:
        for (kind, index), stored in self._stored.items():
            if kind == "activations" or (kind != "entering" and index < self.decoder.first):
                self._stored[kind, index] = stored[:0].clone()

    def extend(self, sequences: Sequence[Sequence[int]]) -> None:
        more = Prefill(self.decoder, sequences)
        more.keep_last_tokens_only()
        self.keep_last_tokens_only()
        for name, stored in more._stored.items():
            self._stored[name] = torch.cat([self._stored[name], stored])
        self.slots += [[slot + self._size for slot in slots] for slots in more.slots]
        self.sequences += sequences
        self._size += more._size

    def run(self, indices: Sequence[int], change: Change | None = None) -> tuple[torch.Tensor, Trace]:
        """Run the last token of these sequences again, from the first edited layer up."""
        decoder, hidden = self.decoder, None
        past, mask = pad_left([self.slots[index][:-1] for index in indices], decoder.device)
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        ids = torch.tensor([[self.sequences[index][-1]] for index in indices], device=decoder.device)
        if decoder.first:
            hidden = self._stored["entering", 0][[self.slots[index][-1] for index in indices]][:, None]
        entering = (hidden, None) if self._layers_return_tuples else hidden
        skipping = skipped(decoder.layers[: decoder.first], entering)
        with attention_for_backward(decoder.device), skipping, decoder.traced(change) as trace:
            return padded_logits(decoder.model, ids, mask, self._cache(past, past))[:, -1], trace

    def _cache(self, slots: torch.Tensor, lower_slots: torch.Tensor) -> Cache:
        """One that starts with these slots, which below the edit have other numbers."""

        def layer(index: int) -> _StoredLayer:
            stored = [self._stored.get((kind, index)) for kind in ("keys", "values")]
            return _StoredLayer(stored, lower_slots if index < self.decoder.first else slots)

        return Cache(layers=list(map(layer, range(len(self.decoder.layers)))))

    @torch.no_grad()
    def _run(self, batch: list[int]) -> None:
        decoder, device = self.decoder, self.decoder.device
        past, past_mask = pad_left([self.slots[i][: self._starts[i]] for i in batch], device)
        # New tokens are padded on the right, so that no gap distorts a sliding window.
        ids = pad_right([self.sequences[i][self._starts[i] :] for i in batch], device)
        padded = pad_right([self.slots[i][self._starts[i] :] for i in batch], device)
        slots, full_mask = padded.flatten(), torch.cat([past_mask, padded.sign()], 1)
        cache = self._cache(past, self._shared[past.cpu()])

        def store(
            kind: str, index: int, rows: torch.Tensor, where: torch.Tensor = slots, size: int = self._size
        ) -> None:
            if (kind, index) not in self._stored:
                self._stored[kind, index] = rows.new_zeros(size, *rows.shape[1:])
            self._stored[kind, index][where.to(rows.device)] = rows

        def store_entering(module: torch.nn.Module, inputs: Any, output: Any) -> None:
            self._layers_return_tuples = isinstance(output, tuple)
            store("entering", 0, (output[0] if self._layers_return_tuples else output).flatten(0, 1))

        below = decoder.layers[decoder.first - 1]
        with decoder.traced() as trace, below.register_forward_hook(store_entering):
            padded_logits(decoder.model, ids, full_mask, cache)
        endings = {i: self._endings[slot] for i, slot in enumerate(slots.tolist()) if slot in self._endings}
        where = torch.tensor(list(endings.values()), dtype=torch.long)
        for index, activations in trace.activations.items():
            store("activations", index, activations[list(endings)].to(self._dtype), where, len(self._endings))
        lower = self._shared[slots.cpu()], self._shared_size
        for index, layer in enumerate(cache.layers):
            for kind, new in zip(("keys", "values"), layer.new, strict=True):
                rows = new.transpose(1, 2).flatten(0, 1).to(self._dtype)
                store(kind, index, rows, *(lower if index < decoder.first else ()))


class _StoredLayer(DynamicLayer):
    """Gathers its keys and values only when they are asked for, so that one layer's exist at a time."""

    def __init__(self, stored: Sequence[Any], slots: torch.Tensor) -> None:
        super().__init__()
        self._stored, self._slots = stored, slots
        self.new: tuple[torch.Tensor, ...] = ()

    def get_seq_length(self) -> int:
        return self._slots.shape[1] + (self.new[0].shape[2] if self.new else 0)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.new, slots = (keys, values), self._slots.to(keys.device)
        if not slots.numel():
            return keys, values
        pairs = zip(self._stored, self.new, strict=True)
        return tuple(torch.cat([old[slots].transpose(1, 2).to(new.dtype), new], 2) for old, new in pairs)


def _assign_slots(sequences: Sequence[Sequence[int]]) -> tuple[list[list[int]], list[int], list[list[int]]]:
    """Each sequence's slots, where its own tokens start, and the sequences in an order that can be run."""
    tree: dict[tuple[int, ...], int] = {}
    wave_of_slot = [-1]
    all_slots: list[list[int]] = [[] for _ in sequences]
    starts, waves = [0] * len(sequences), defaultdict(list)
    # Longest first, so that a sequence that is the start of another needs no pass of its own.
    for index, tokens in sorted(enumerate(sequences), key=lambda item: -len(item[1])):
        slots: list[int] = []
        start, wave = 0, 0
        for position, token in enumerate(tokens):
            node = (slots[-1], token) if slots else (0, *tokens[:_SHORTEST_SHARED])
            if node in tree:
                start, wave = position + 1, wave_of_slot[tree[node]] + 1
            else:
                tree[node] = len(wave_of_slot)
                wave_of_slot.append(wave)
            slots.append(tree[node])
        all_slots[index], starts[index] = slots, start
        if start < len(tokens):
            waves[wave].append(index)
    return all_slots, starts, [waves[wave] for wave in sorted(waves)]
