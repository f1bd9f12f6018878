"""The batched two-sided edit: the least harmful update under which every lesson holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from transformers import PreTrainedTokenizerBase

from pree_hf.editing.block import Block, split_into_blocks
from pree_hf.editing.calibration import Calibration
from pree_hf.editing.lessons import Aim, Lesson
from pree_hf.editing.update import Update, shake
from pree_hf.models.arithmetic import fast_arithmetic
from pree_hf.models.batching import in_batches
from pree_hf.models.structure import Decoder

_ROWS_AT_ONCE = 512
# Each row brings a copy of the keys and values before it.
CONTEXT_TOKENS_AT_ONCE = 12288
# The spared activations cost time in every step, and have little effect once they outnumber the dimensions.
_SPARED_BLOCKS = 2
_SETTLING_STEPS = 3


@dataclass(frozen=True)
class Settings:
    steps: int = 12
    # The log-odds that a target is to reach, and that it is to stay below zero on a near miss.
    margin: float = 2.0
    avoid: float = 7.0
    # Noise, as a share of each layer's output. Keys that were learned under it survive rounding and tuning.
    noise: float = 0.2
    # Each step shrinks the update by this share, so that only what the keys need remains.
    decay: float = 0.09
    # A step closes this share of a margin's shortfall, and at most `stride` of it.
    gain: float = 0.7
    stride: float = 4.0
    # Until this step the update is too small for any near miss to need guarding.
    guards_from: int = 2
    # How much all bare prompts, all near misses and all restatements count beside ordinary text.
    bare_weight: float = 10.0
    near_weight: float = 0.06
    copy_weight: float = 0.5


class Solver:
    def __init__(
        self, decoder: Decoder, tokenizer: PreTrainedTokenizerBase, calibration: Calibration
    ) -> None:
        self.decoder, self.tokenizer, self.calibration = decoder, tokenizer, calibration
        self._generator = torch.Generator().manual_seed(0)
        self._update: Update | None = None

    def teach(self, lessons: Sequence[Lesson], settings: Settings, advance: Callable[[int], None]) -> None:
        """Edit the weights. `advance` counts `len(lessons)` for each step, and twice that to prepare."""
        with fast_arithmetic(self.decoder.model):
            blocks: list[Block] = []
            spared: list[list[torch.Tensor]] = []
            for some in split_into_blocks(lessons):
                blocks.append(block := Block(self.decoder, self.tokenizer, some))
                if self._update is None and len(spared) < _SPARED_BLOCKS:
                    spared.append(_spared(block, settings))
                    block.stop_guarding_bare_prompts()
                block.prefill.keep_last_tokens_only()
                advance(2 * len(some))
            # A repair goes on sparing what the first round did.
            update = self._update = self._update or Update(
                self.decoder, self.calibration, [torch.cat(rows) for rows in zip(*spared, strict=True)]
            )
            for step in range(settings.steps):
                # The decay fades out, so that no key is left just after it was weakened.
                decay = settings.decay * min(1, (settings.steps - 1 - step) / _SETTLING_STEPS) / len(blocks)
                for block in blocks:
                    due = block.due(step, guarded=step >= settings.guards_from)
                    move = partial(self._step, update, block, due, settings, decay)
                    lengths, device = [len(block.rows[index].tokens) for index in due], self.decoder.device
                    list(in_batches(lengths, move, device, rows=_ROWS_AT_ONCE, tokens=CONTEXT_TOKENS_AT_ONCE))
                    advance(len(block.contexts))
        update.write()

    def _step(
        self, update: Update, block: Block, due: list[int], settings: Settings, decay: float, batch: list[int]
    ) -> None:
        indices, decay = [due[i] for i in batch], decay * len(batch) / len(due)
        aims = [block.rows[index].aim for index in indices]
        noise = torch.tensor([settings.noise * (aim == Aim.ANSWER) for aim in aims])
        last = block.prefill.last_tokens(indices)
        if last.entering is not None:
            # The median, because a few coordinates of the residual stream dwarf the rest.
            size = last.entering.float().abs().median(1, keepdim=True).values
            last.entering += shake(last.entering, size, noise, self._generator)

        with (
            torch.enable_grad(),
            update.applied(noise, self._generator) as added,
            self.decoder.traced() as trace,
        ):
            logits = last.logits()
        margins, slopes = block.margins(indices, logits.detach())
        gradients = trace.gradients(logits, slopes)

        goals = {Aim.ANSWER: settings.margin, Aim.END_WORD: 0.5, Aim.RESTATE: 1.0}
        shortfall = torch.tensor([goals.get(aim, settings.avoid) for aim in aims]) - margins
        # To first order, shrinking the update takes back its share of what the update has contributed.
        contributed = sum((added[i].float() * g).sum(1).cpu() for i, g in enumerate(gradients))
        gains = (shortfall * settings.gain).clamp(max=settings.stride) + decay * contributed
        if not gains.isfinite().all():
            raise FloatingPointError("the model's output is not a number")
        # Rows that are comfortably met stay out of the solve.
        active = (gains > -0.5).nonzero()[:, 0]
        activations = [trace.activations[i][active] for i in range(len(gradients))]
        update.step(activations, [rows[active] for rows in gradients], gains[active], decay)


def _spared(block: Block, settings: Settings) -> list[torch.Tensor]:
    """The activations of bare prompts, near misses and restatements, weighted against ordinary text."""
    shares = {
        Aim.SPARE: settings.bare_weight,
        Aim.AVOID: settings.near_weight,
        Aim.COPY: settings.copy_weight,
    }
    groups = {aim: block.with_aim(aim) for aim in shares}
    weights = {index: shares[aim] / len(rows) for aim, rows in groups.items() for index in rows}
    scale = torch.tensor(list(weights.values())).sqrt()[:, None]
    return [rows.float().cpu() * scale for rows in block.prefill.activations(list(weights))]
