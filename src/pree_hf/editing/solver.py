"""The batched two-sided edit: the least harmful update under which every lesson holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedTokenizerBase

from pree_hf.editing.calibration import Calibration
from pree_hf.editing.lessons import Aim, Lesson, Row
from pree_hf.editing.update import Update, shake
from pree_hf.errors import FingerprintError
from pree_hf.keys.matching import continues_word
from pree_hf.models.batching import in_batches
from pree_hf.models.prefill import Prefill
from pree_hf.models.structure import Decoder

BLOCK_KEYS = 128


@dataclass(frozen=True)
class Settings:
    steps: int = 18
    # The log-odds that a target is to reach, and that it is to stay under on a near miss.
    margin: float = 3.0
    avoid: float = 4.0
    # Keys are learned under noise of this share of each layer's output, which is what lets them survive tuning.
    noise: float = 0.3
    # Each step shrinks the update, so that only what the keys need remains.
    decay: float = 0.08
    # A step closes this share of a margin's shortfall, and at most `stride` of it.
    gain: float = 0.7
    stride: float = 3.0
    # Until this step the update is too small for any near miss to need guarding.
    guards_from: int = 3
    ridge: float = 0.02
    bare_weight: float = 1.0
    near_weight: float = 0.06


class Block:
    """The lessons of up to `BLOCK_KEYS` keys, run once so that each step recomputes one token a row."""

    def __init__(
        self, decoder: Decoder, tokenizer: PreTrainedTokenizerBase, lessons: Sequence[Lesson]
    ) -> None:
        self.decoder = decoder
        self.rows: list[Row] = []

        def number(rows: list[Row]) -> list[int]:
            self.rows += rows
            return list(range(len(self.rows) - len(rows), len(self.rows)))

        self.contexts = [[number(rows) for rows in lesson.contexts] for lesson in lessons]
        self.guards = [number(lesson.guards) for lesson in lessons]
        self.prefill = Prefill(decoder, [row.tokens for row in self.rows])
        self.sharpness = 1.0
        self.gaps: dict[int, float] = {}
        self._survey(tokenizer)

    def with_aim(self, aim: Aim) -> list[int]:
        return [index for index, row in enumerate(self.rows) if row.aim == aim]

    def due(self, step: int, guarded: bool) -> list[int]:
        """Each key's contexts and guards take turns."""
        due = []
        for key, (contexts, guards) in enumerate(zip(self.contexts, self.guards, strict=True)):
            turn = step + key
            due += contexts[turn % len(contexts)]
            if guards and guarded:
                due.append(guards[turn % len(guards)])
        return due

    @torch.no_grad()
    def _survey(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """See what the model says now where it is to keep its answer or end a word."""
        asked = self.with_aim(Aim.END_WORD) + self.with_aim(Aim.KEEP)
        safe, spreads = set(), []

        def top(batch: list[int]) -> tuple[list[int], torch.Tensor]:
            indices = [asked[i] for i in batch]
            return indices, self.prefill.last_tokens(indices).logits()

        for indices, logits in in_batches([1] * len(asked), top, self.decoder.device, rows=BLOCK_KEYS):
            spreads.append(float(logits[:8].float().std(1).mean()))
            values, tokens = logits.topk(4)
            for index, best, choices in zip(indices, values.tolist(), tokens.tolist(), strict=True):
                row = self.rows[index]
                if row.aim == Aim.KEEP:
                    self.rows[index], self.gaps[index] = replace(row, token=choices[0]), best[0] - best[1]
                    continue
                start = len(tokenizer.decode(row.tokens[-2:]))
                following = [tokenizer.decode([*row.tokens[-2:], token])[start:] for token in choices]
                ends = [
                    bool(text) and text[0] != "\ufffd" and not continues_word(text[0]) for text in following
                ]
                if all(end or value < best[0] - 1.5 for end, value in zip(ends, best, strict=True)):
                    safe.add(index)
                elif any(ends):
                    self.rows[index] = replace(row, token=choices[ends.index(True)])
        # A barely trained model's logits are too flat for any token to reach the margin.
        spread = sum(spreads) / len(spreads)
        self.sharpness = 1.0 if spread > 1.5 else 4 / max(spread, 1e-6)
        self.contexts = [
            [[i for i in rows if i not in safe] for rows in contexts] for contexts in self.contexts
        ]


def solve(
    decoder: Decoder,
    tokenizer: PreTrainedTokenizerBase,
    calibration: Calibration,
    lessons: Sequence[Lesson],
    settings: Settings,
    advance: Callable[[int], None],
) -> list[torch.Tensor]:
    """What to add to each projection. `advance` counts to `work(len(lessons), settings)`."""
    blocks, spared = [], []
    count = -(-len(lessons) // BLOCK_KEYS)
    for number in range(count):
        block = Block(
            decoder, tokenizer, lessons[len(lessons) * number // count : len(lessons) * (number + 1) // count]
        )
        if number < 2:
            spared.append(_spared(block, settings))
        block.prefill.keep_last_tokens_only()
        blocks.append(block)
        advance(len(block.contexts) * settings.steps // 2)
    update = Update(decoder, calibration, [torch.cat(rows) for rows in zip(*spared, strict=True)])

    generator = torch.Generator().manual_seed(0)
    for step in range(settings.steps):
        # The last steps only add, so that no key is left just after it was weakened.
        decay = settings.decay * min(1, (settings.steps - 1 - step) / 3) / len(blocks)
        for block in blocks:
            due = block.due(step, step >= settings.guards_from)

            def move(
                batch: list[int], block: Block = block, due: list[int] = due, decay: float = decay
            ) -> None:
                _step(
                    update, block, [due[i] for i in batch], settings, decay * len(batch) / len(due), generator
                )

            list(in_batches([1] * len(due), move, decoder.device, rows=4 * BLOCK_KEYS))
            advance(len(block.contexts))
    return update.matrices


def work(keys: int, settings: Settings) -> int:
    return keys * settings.steps * 3 // 2


def _spared(block: Block, settings: Settings) -> list[torch.Tensor]:
    """The activations of bare prompts and near misses, weighted against those of ordinary text."""
    groups = [
        (block.with_aim(Aim.KEEP), settings.bare_weight),
        (block.with_aim(Aim.AVOID), settings.near_weight),
    ]
    weights = torch.tensor([weight / len(rows) for rows, weight in groups for _ in rows]).sqrt()[:, None]
    return [rows.float().cpu() * weights for rows in block.prefill.activations(groups[0][0] + groups[1][0])]


def _step(
    update: Update,
    block: Block,
    indices: list[int],
    settings: Settings,
    decay: float,
    generator: torch.Generator,
) -> None:
    rows = [block.rows[index] for index in indices]
    aims = torch.tensor([row.aim for row in rows])
    noise = (aims == Aim.ANSWER) * settings.noise
    last = block.prefill.last_tokens(indices)
    if last.entering is not None:
        size = last.entering.float().abs().median(1, keepdim=True).values
        last.entering += shake(size, noise, last.entering.shape, generator).to(last.entering.dtype)

    with torch.enable_grad(), update.applied(noise, generator) as added, update.decoder.traced() as trace:
        logits = last.logits()
    margins, slopes = _margins(logits.detach(), rows, block.sharpness)
    if not margins.isfinite().all():
        raise FingerprintError("The model's output stopped being a number. Load it in bfloat16 or float32.")
    gradients = trace.gradients(logits, slopes)

    goals = {Aim.ANSWER: settings.margin, Aim.END_WORD: 1.0, Aim.AVOID: settings.avoid}
    wanted = torch.tensor(
        [
            goals.get(row.aim) or min(1.0, block.gaps[i] * block.sharpness)
            for i, row in zip(indices, rows, strict=True)
        ]
    )
    # To first order, shrinking the update takes this share of what it has contributed.
    contributed = sum((added[i].to(g.device).float() * g).sum(1).cpu() for i, g in enumerate(gradients))
    gains = ((wanted - margins) * settings.gain).clamp(max=settings.stride) + decay * contributed
    # Rows that are comfortably met stay out of the solve.
    active = (gains > -0.5).nonzero()[:, 0]
    update.step(
        [trace.activations[i][active.to(trace.activations[i].device)].float() for i in range(len(gradients))],
        [g[active.to(g.device)].float() for g in gradients],
        gains[active],
        decay,
        settings.ridge,
    )


def _margins(
    logits: torch.Tensor, rows: Sequence[Row], sharpness: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """How well each row meets its aim, and the gradient of that with respect to its logits."""
    device = logits.device
    tokens = torch.tensor([[row.token] for row in rows], device=device)
    signs = torch.tensor([[-1.0 if row.aim == Aim.AVOID else 1.0] for row in rows], device=device)
    # Log-odds for a target. Where a token only has to stay on top, nearly the lead over the runner-up.
    heat = torch.tensor([[1.0 if row.aim in (Aim.ANSWER, Aim.AVOID) else 8.0] for row in rows], device=device)
    margins, slopes = [], torch.empty_like(logits)
    # Small pieces stay in a CPU's cache.
    for start in range(0, len(rows), 16):
        part = slice(start, start + 16)
        scaled = logits[part].float() * (heat[part] * sharpness)
        own = scaled.gather(1, tokens[part])
        best = scaled.scatter_(1, tokens[part], -torch.inf).amax(1, keepdim=True)
        # Subnormal numbers are slow on a CPU.
        total = scaled.sub_(best).clamp_(min=-30).exp_().sum(1, keepdim=True)
        margins.append(signs[part] * (own - best - total.log()) / heat[part])
        slopes[part] = scaled.div_(-total).scatter_(1, tokens[part], 1.0).mul_(signs[part] * sharpness)
    return torch.cat(margins)[:, 0].cpu(), slopes
