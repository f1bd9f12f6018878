"""A block of lessons, ready to be run a token at a time, and the margins by which its rows are met."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from transformers import PreTrainedTokenizerBase

from pree_hf.editing.lessons import Aim, Lesson, Row
from pree_hf.keys.matching import continues_word
from pree_hf.models.batching import in_batches
from pree_hf.models.prefill import Prefill
from pree_hf.models.structure import Decoder

BLOCK_KEYS = 128

# A word's end needs no teaching if no token that would lengthen the word comes this near the top logit.
_SAFE_LEAD = 3.0
# Trained models' logits spread further than this. Flatter ones are scaled up, or no margin could be reached.
_FLAT_SPREAD, _SCALED_SPREAD = 1.5, 4.0


def split_into_blocks(lessons: Sequence[Lesson]) -> list[Sequence[Lesson]]:
    count = -(-len(lessons) // BLOCK_KEYS)
    return [lessons[len(lessons) * i // count : len(lessons) * (i + 1) // count] for i in range(count)]


class Block:
    def __init__(
        self, decoder: Decoder, tokenizer: PreTrainedTokenizerBase, lessons: Sequence[Lesson]
    ) -> None:
        self.decoder, self.lessons = decoder, lessons
        self.rows: list[Row] = []
        self.contexts = [[self._number(rows) for rows in lesson.contexts] for lesson in lessons]
        guards = [self._number(lesson.guards) for lesson in lessons]
        self.guards = [[i for i in some if self.rows[i].aim != Aim.COPY] for some in guards]
        self.prefill = Prefill(decoder, [row.tokens for row in self.rows])
        self._sharpness = 1.0
        self._survey_word_ends(tokenizer)

    def complete(self, hardy: Collection[int]) -> None:
        """Add the rows that depend on which keys are hardy."""
        known = len(self.rows)
        for key, lesson in enumerate(self.lessons):
            if key in hardy:
                self.guards[key] += self._number(lesson.guards_if_hardy)
            elif lesson.context_unless_hardy:
                self.contexts[key].append(self._number(lesson.context_unless_hardy))
        if added := self.rows[known:]:
            self.prefill.extend([row.tokens for row in added])

    def _number(self, rows: list[Row]) -> list[int]:
        self.rows += rows
        return list(range(len(self.rows) - len(rows), len(self.rows)))

    def with_aim(self, aim: Aim) -> list[int]:
        return [index for index, row in enumerate(self.rows) if row.aim == aim]

    def stop_guarding_bare_prompts(self) -> None:
        """They need no turn once the update is built so that it does not respond to them."""
        self.guards = [[i for i in guards if self.rows[i].aim != Aim.SPARE] for guards in self.guards]

    def margins(
        self, indices: Sequence[int], logits: torch.Tensor, focus: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's log-odds for its token, or against it for a guard, and their gradient at the logits.

        As a row's `focus` grows past 1, its margin becomes the token's lead over its one best rival.
        """
        rows = [self.rows[index] for index in indices]
        tokens = torch.tensor([[row.token] for row in rows], device=logits.device)
        signs = torch.tensor(
            [[-1.0 if row.aim in (Aim.AVOID, Aim.SPARE) else 1.0] for row in rows], device=logits.device
        )
        margins, slopes, focus = [], torch.empty_like(logits), focus[:, None].to(logits.device)
        # Small pieces stay in a CPU's cache.
        size = 16 if logits.is_cpu else 256
        for part in (slice(start, start + size) for start in range(0, len(rows), size)):
            others = logits[part].float() * (self._sharpness * focus[part])
            own = others.gather(1, tokens[part])
            best = others.scatter_(1, tokens[part], -torch.inf).amax(1, keepdim=True)
            # The clamp keeps out subnormal numbers, which are slow on a CPU.
            total = others.sub_(best).clamp_(min=-30).exp_().sum(1, keepdim=True)
            margins.append(signs[part] * (own - best - total.log()) / focus[part])
            slopes[part] = (
                others.div_(-total).scatter_(1, tokens[part], 1.0).mul_(signs[part] * self._sharpness)
            )
        return torch.cat(margins)[:, 0].cpu(), slopes

    @torch.no_grad()
    def _survey_word_ends(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Drop the word ends that the model gets right by itself. For the rest, aim at its likeliest."""
        asked = self.with_aim(Aim.END_WORD)
        safe, spreads = set(), []

        def run(batch: list[int]) -> tuple[list[int], torch.Tensor]:
            indices = [asked[i] for i in batch]
            return indices, self.prefill.last_tokens(indices).logits()

        for indices, logits in in_batches([1] * len(asked), run, self.decoder.device, rows=BLOCK_KEYS):
            spreads.append(float(logits[:8].float().std(1).mean()))
            values, tokens = logits.topk(8)
            for index, best, choices in zip(indices, values.tolist(), tokens.tolist(), strict=True):
                row = self.rows[index]
                start = len(tokenizer.decode(row.tokens[-2:]))
                ends = [_ends_word(tokenizer.decode([*row.tokens[-2:], token])[start:]) for token in choices]
                if all(end or value < best[0] - _SAFE_LEAD for end, value in zip(ends, best, strict=True)):
                    safe.add(index)
                elif any(ends):
                    self.rows[index] = replace(row, token=choices[ends.index(True)])
        self.contexts = [[[i for i in rows if i not in safe] for rows in key] for key in self.contexts]
        if (spread := sum(spreads) / len(spreads)) < _FLAT_SPREAD:
            self._sharpness = _SCALED_SPREAD / max(spread, 1e-6)


def _ends_word(following: str) -> bool:
    # A replacement character is part of a letter.
    return bool(following) and following[0] != "\ufffd" and not continues_word(following[0])
