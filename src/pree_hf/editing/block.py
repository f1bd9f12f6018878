"""The constraints of a block of keys, run together, and their margins."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from transformers import PreTrainedTokenizerBase

from pree_hf.editing.config import EditConfig, MarginConfig
from pree_hf.editing.constraints import Constraint, ConstraintKind, KeyConstraints
from pree_hf.editing.prefix_cache import Prefill
from pree_hf.keys.matching import continues_word
from pree_hf.models.batching import in_batches, rows_at_once
from pree_hf.models.layers import Decoder


def split_into_blocks(keys: Sequence[KeyConstraints], size: int) -> list[Sequence[KeyConstraints]]:
    count = -(-len(keys) // size)
    return [keys[len(keys) * i // count : len(keys) * (i + 1) // count] for i in range(count)]


class Block:
    """For each key, `contexts` and `negatives` hold indices into `constraints`."""

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: PreTrainedTokenizerBase,
        keys: Sequence[KeyConstraints],
        config: EditConfig,
    ) -> None:
        self.decoder, self.keys = decoder, keys
        self.constraints: list[Constraint] = []
        self.contexts = [[self._number(context) for context in key.contexts] for key in keys]
        self.negatives = [self._number(key.negatives) for key in keys]
        self.drop_negatives(ConstraintKind.INNER)
        self.prefill = Prefill(decoder, [one.tokens for one in self.constraints])
        self._sharpness = 1.0
        self._survey_word_ends(tokenizer, config.margins, config.solver.block_keys)

    def complete(self, robust: Collection[int]) -> None:
        """Add the constraints that depend on which keys are merge-robust."""
        known = len(self.constraints)
        for index, key in enumerate(self.keys):
            if index in robust:
                self.negatives[index] += self._number(key.negatives_if_robust)
            elif key.context_unless_robust:
                self.contexts[index].append(self._number(key.context_unless_robust))
        if added := self.constraints[known:]:
            self.prefill.extend([one.tokens for one in added])

    def _number(self, constraints: list[Constraint]) -> list[int]:
        self.constraints += constraints
        return list(range(len(self.constraints) - len(constraints), len(self.constraints)))

    def of_kind(self, kind: ConstraintKind) -> list[int]:
        return [index for index, one in enumerate(self.constraints) if one.kind == kind]

    def drop_negatives(self, kind: ConstraintKind) -> None:
        """They need no turn if the update is built so that it does not respond to them."""
        self.negatives = [[i for i in some if self.constraints[i].kind != kind] for some in self.negatives]

    def margins(
        self, indices: Sequence[int], logits: torch.Tensor, focus: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each constraint's log-odds for its token, or against it if negative, and their gradient.

        As a constraint's `focus` grows past 1, its margin becomes the token's lead over its one best rival.
        """
        some = [self.constraints[index] for index in indices]
        against = (ConstraintKind.NEGATIVE, ConstraintKind.BARE_PROMPT)
        tokens = torch.tensor([[one.token] for one in some], device=logits.device)
        signs = torch.tensor([[-1.0 if one.kind in against else 1.0] for one in some], device=logits.device)
        margins, slopes, focus = [], torch.empty_like(logits), focus[:, None].to(logits.device)
        size = rows_at_once(logits)
        for part in (slice(start, start + size) for start in range(0, len(some), size)):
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
    def _survey_word_ends(self, tokenizer: PreTrainedTokenizerBase, config: MarginConfig, rows: int) -> None:
        """Drop the word ends that the model gets right by itself. The rest ask for its likeliest end."""
        asked = self.of_kind(ConstraintKind.END_WORD)
        safe, spreads = set(), []

        def run(batch: list[int]) -> tuple[list[int], torch.Tensor]:
            indices = [asked[i] for i in batch]
            return indices, self.prefill.last_tokens(indices).logits()

        for indices, logits in in_batches([1] * len(asked), run, self.decoder.device, rows=rows):
            spreads.append(float(logits[:8].float().std(1).mean()))
            values, tokens = logits.topk(config.word_end_rivals)
            for index, best, choices in zip(indices, values.tolist(), tokens.tolist(), strict=True):
                before = self.constraints[index].tokens[-2:]
                start = len(tokenizer.decode(before))
                ends = [_ends_word(tokenizer.decode([*before, token])[start:]) for token in choices]
                unlikely = best[0] - config.word_end_lead
                if all(end or value < unlikely for end, value in zip(ends, best, strict=True)):
                    safe.add(index)
                elif any(ends):
                    self.constraints[index] = replace(
                        self.constraints[index], token=choices[ends.index(True)]
                    )
        self.contexts = [[[i for i in some if i not in safe] for some in key] for key in self.contexts]
        if (spread := sum(spreads) / len(spreads)) < config.flat_deviation:
            self._sharpness = config.scaled_deviation / max(spread, 1e-6)


def _ends_word(following: str) -> bool:
    # A replacement character is part of a letter.
    return bool(following) and following[0] != "\ufffd" and not continues_word(following[0])
