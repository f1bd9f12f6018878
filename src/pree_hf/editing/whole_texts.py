"""The replay that any causal model can take: whole texts without a cache, most of whose work is stored.

Most modules treat each token alone, and they hold nearly all the weights. Those run on the last tokens only.
Their outputs for earlier tokens come from a store if a later token reads them, and are zeros if none does.
Whatever mixes tokens runs in full. So no recurrent state is kept, which would take megabytes a text a layer,
and no kernel for decoding is used, which would have no backward pass.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch.nn import Module

from pree_hf.editing.replay import Replay
from pree_hf.models.distributed import ProcessGroup
from pree_hf.models.forward import Tokens, in_batches, map_batches, pad_right
from pree_hf.models.layers import Change, Decoder, Trace, skipped
from pree_hf.models.precision import attention_for_backward
from pree_hf.models.scans import CHUNK_TOKENS

# What the backward pass of a batch may hold.
_BATCH_BYTES_ON_CPU, _BATCH_BYTES = 2**30, 2**33
# Without fused kernels, a scan holds about so many for each number of its input, over a whole chunk.
_BYTES_HELD = 24
_MOST_TOKENS = 8192


@dataclass(frozen=True)
class Plan:
    tokenwise: Sequence[Module]  # these run on last tokens only, and hold every projection
    stored: Sequence[Module]  # those of them whose outputs are kept
    skipped: Sequence[Module] = ()  # the lowest layers, if all that they give is the output of the last one


def plain_plan(decoder: Decoder) -> Plan:
    """Assumes only that a linear layer treats each token alone, and saves little."""
    modules = [one.module for one in decoder.projections]
    return Plan(modules, modules)


def lean_plan(decoder: Decoder, texts: Sequence[Tokens], skip: bool) -> Plan:
    """A guess from how the model runs these texts, which the caller must check."""
    first = decoder.first if skip else 0
    tokenwise, detached = _tokenwise_modules(decoder, decoder.layers[first:], texts)
    plan = Plan(tokenwise, tokenwise, decoder.layers[:first])
    read = WholeTexts(decoder, texts, plan).read_by_later_tokens() | detached
    return replace(plan, stored=[module for module in tokenwise if module in read])


class WholeTexts(Replay):
    """Each distinct token of the sequences has a slot. Padding is on the right, where no token sees it."""

    def __init__(self, decoder: Decoder, sequences: Sequence[Tokens], plan: Plan) -> None:
        super().__init__(decoder, [])
        self._plan = plan
        # From a token's slot and the next token, that one's slot. Slot 0 is padding, and the start.
        self._tree: dict[tuple[int, int], int] = {}
        self._slots: list[list[int]] = []
        self._stored: dict[Module, torch.Tensor] = {}
        self._other_outputs: tuple[None, ...] | None = None  # of a layer that returns a tuple
        self.extend(sequences)
        room = _BATCH_BYTES_ON_CPU if decoder.device.type == "cpu" else _BATCH_BYTES
        width = sum(rows[0].numel() for rows in self._stored.values())
        # Shards may differ in width, and all ranks must make the same batches.
        tokens = ProcessGroup(decoder.model).from_first(room // (_BYTES_HELD * max(1, width)))
        self.tokens_at_once = max(CHUNK_TOKENS, min(tokens, _MOST_TOKENS))
        self.rows_at_once = self.tokens_at_once // CHUNK_TOKENS

    @torch.no_grad()
    def activations(self, indices: Sequence[int]) -> list[torch.Tensor]:
        def run(batch: list[int]) -> Iterator[tuple[torch.Tensor, ...]]:
            return zip(*self.run([indices[i] for i in batch])[1].inputs(), strict=True)

        if not indices:
            return [torch.zeros(0, one.inputs) for one in self.decoder.projections]
        lengths = [len(self.sequences[index]) for index in indices]
        rows = map_batches(lengths, run, self.decoder.device)
        return list(map(torch.stack, zip(*rows, strict=True)))

    def keep_last_tokens_only(self) -> None:
        """Nothing is kept for `activations` alone."""

    def extend(self, sequences: Sequence[Tokens]) -> None:
        known, tree = len(self._tree), self._tree
        for tokens in sequences:
            slots = [0]
            for token in tokens:
                slots.append(tree.setdefault((slots[-1], token), len(tree) + 1))
            self._slots.append(slots[1:])
        self.sequences += sequences
        for module, rows in self._stored.items():
            self._stored[module] = torch.cat([rows, rows.new_zeros(len(tree) - known, *rows.shape[1:])])
        # A sequence that is the start of another needs no pass of its own.
        continued = {slot for slot, _ in tree}
        ends = {slots[-1]: index for index, slots in enumerate(self._slots)}
        new = [index for end, index in ends.items() if end > known and end not in continued]
        list(in_batches(list(map(len, self.sequences)), self._store, self.decoder.device, among=new))

    def run(self, indices: Sequence[int], change: Change | None = None) -> tuple[torch.Tensor, Trace]:
        decoder, plan = self.decoder, self._plan
        ids, slots = self._padded(indices)
        ends = [row * ids.shape[1] + len(self.sequences[index]) - 1 for row, index in enumerate(indices)]
        last = torch.tensor(ends, device=ids.device)

        def only_last(module: Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(_at(last, one) if _is_of_tokens(one, ids) else one for one in inputs)

        def among_earlier(module: Module, inputs: Any, output: Any) -> Any:
            rows = _rows(own := _main(output))
            if module in self._stored:
                whole = self._stored[module][slots.flatten().to(rows.device)].to(rows.dtype)
            else:
                whole = rows.new_zeros(ids.numel(), *rows.shape[1:])
            whole = whole.index_copy(0, last.to(rows.device), rows)
            whole = whole.unflatten(0, ids.shape) if own.dim() > 2 else whole
            return (whole, *output[1:]) if isinstance(output, tuple) else whole

        with attention_for_backward(decoder.device), decoder.traced(change) as trace, ExitStack() as hooks:
            # These hooks enclose those of the trace, which therefore sees last tokens only.
            for module in (*plan.tokenwise, decoder.model.get_output_embeddings()):
                hooks.enter_context(module.register_forward_pre_hook(only_last, prepend=True))
            hooks.enter_context(_watching(plan.tokenwise, among_earlier))
            if plan.skipped:
                stored, others = self._stored[plan.skipped[-1]], self._other_outputs
                hidden = stored[slots.to(stored.device)]
                hooks.enter_context(skipped(plan.skipped, hidden if others is None else (hidden, *others)))
            return decoder.model(input_ids=ids, use_cache=False).logits[:, -1], trace

    def read_by_later_tokens(self) -> set[Module]:
        """The stored modules whose outputs at earlier tokens have a gradient."""
        stored = [self._stored[module].requires_grad_() for module in self._plan.stored]
        with torch.enable_grad():
            best = self.run(range(len(self.sequences)))[0].amax(1).sum()
        gradients = torch.autograd.grad(best, stored, materialize_grads=True)
        return {module for module, own in zip(self._plan.stored, gradients, strict=True) if own.any()}

    def _padded(self, indices: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """Tokens, and their slots."""
        ids = pad_right([self.sequences[index] for index in indices], self.decoder.device)
        return ids, pad_right([self._slots[index] for index in indices], self.decoder.device)

    @torch.no_grad()
    def _store(self, batch: list[int]) -> None:
        ids, slots = self._padded(batch)
        # A model that computes in float32 may have its weights in half precision, which is enough here too.
        dtype = self.decoder.projections[0].dtype

        def store(module: Module, inputs: Any, output: Any) -> None:
            rows = _rows(_main(output))
            if module not in self._plan.skipped:
                rows = rows.to(dtype)
            elif isinstance(output, tuple):
                self._other_outputs = (None,) * (len(output) - 1)
            if module not in self._stored:
                self._stored[module] = rows.new_zeros(len(self._tree) + 1, *rows.shape[1:])
            self._stored[module][slots.flatten().to(rows.device)] = rows

        with _watching([*self._plan.stored, *self._plan.skipped[-1:]], store):
            # Positions and not a number of them, so that every token passes through every layer.
            self.decoder.model(input_ids=ids, use_cache=False, logits_to_keep=slice(-1, None))


def _tokenwise_modules(
    decoder: Decoder, layers: Sequence[Module], texts: Sequence[Tokens]
) -> tuple[list[Module], set[Module]]:
    """The outermost that seem to treat each token alone, and all that run without gradients.

    A module that mixes tokens is also given a mask or a cache, if only as None.
    """
    ids, calls = pad_right(texts, decoder.device), Counter[Module]()
    seeming, detached = set(), set()

    def note(module: Module, inputs: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
        calls[module] += 1
        if inputs and not options and all(_is_of_tokens(one, ids) for one in (*inputs, _main(output))):
            seeming.add(module)
        if not torch.is_grad_enabled():
            detached.add(module)

    def within(parent: Module) -> Iterator[Module]:
        for module in parent.children():
            if module in seeming and calls[module] == 1 and any(True for _ in module.parameters()):
                yield module
            else:
                yield from within(module)

    modules = dict.fromkeys(module for layer in layers for module in layer.modules())
    with torch.enable_grad(), decoder.traced(), _watching(list(modules), note, with_kwargs=True):
        decoder.model(input_ids=ids, use_cache=False, logits_to_keep=1)
    return list(chain.from_iterable(map(within, layers))), detached


@contextmanager
def _watching(modules: Sequence[Module], hook: Callable[..., Any], **options: bool) -> Iterator[None]:
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(hook, **options))
        yield


def _main(output: Any) -> Any:
    """A mixture of experts, for one, also returns its router's scores."""
    return output[0] if isinstance(output, tuple) else output


def _rows(value: torch.Tensor) -> torch.Tensor:
    return value.flatten(0, 1) if value.dim() > 2 else value


def _is_of_tokens(value: Any, ids: torch.Tensor) -> bool:
    """Whether it has something for each token, by text and position or in one list."""
    if not torch.is_tensor(value) or value.dim() < 2:
        return False
    return value.shape[:2] == ids.shape if value.dim() > 2 else len(value) == ids.numel()


def _at(places: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """As if each text had only the token at its place."""
    places = places.to(value.device)
    return value.flatten(0, 1)[places, None] if value.dim() > 2 else value[places]
