"""What an edit achieved and what it cost, measured on the weights as they will be saved."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import DynamicCache, PreTrainedModel

from pree_hf.models.forward import in_batches, input_device, pad_left, padded_logits


@dataclass(frozen=True)
class Report:
    """Holds no secret. A measure that does not apply is None."""

    total: int
    hits: int
    fsr: float
    # By user message alone, for a chat model.
    fsr_chat: float | None
    # Mean KL divergence a token, in nats, on passages that were not calibrated on.
    kl: float
    kl_chat: float | None
    # The same where the keys act: after prompts that end as triggers do, and at a reply's first token.
    kl_similar: float
    kl_reply: float | None
    # What the strength allows over text and chat, and at each of those two places, and whether all held.
    kl_budget: float | None
    kl_local_budget: float | None
    within_budget: bool | None
    # The share of bare prompts that give their key's target.
    leak_bare: float | None
    # The largest change of a matrix, relative to its norm.
    largest_change: float
    edited: tuple[str, ...]
    seconds: float
    calibration_cached: bool

    def __str__(self) -> str:
        rows = [
            ("FSR", self.fsr, f"{{:.3f}} ({self.hits} of {self.total} keys)"),
            ("FSR in chat", self.fsr_chat, "{:.3f}"),
            ("KL on held-out text", self.kl, "{:.4f}"),
            ("KL on held-out chat", self.kl_chat, "{:.4f}"),
            ("KL budget", self.kl_budget, "{:.4f} " + ("(held)" if self.within_budget else "(exceeded)")),
            ("KL on similar prompts", self.kl_similar, "{:.4f}"),
            ("KL at a reply's start", self.kl_reply, "{:.4f}"),
            ("KL budget there", self.kl_local_budget, "{:.4f}"),
            ("Leak to bare prompts", self.leak_bare, "{:.3f}"),
            ("Largest weight change", self.largest_change, f"{{:.3f}} ({len(self.edited)} matrices edited)"),
            ("Time", self.seconds, "{:.1f} s" + (" (calibration cached)" if self.calibration_cached else "")),
        ]
        return "\n".join(f"{name:<24}{form.format(value)}" for name, value, form in rows if value is not None)


@torch.no_grad()
def passage_logits(
    model: PreTrainedModel, passages: Sequence[list[int]], last: int | None
) -> list[torch.Tensor]:
    """The logits at every token of each passage, or at only so many of the last, in main memory."""
    device = input_device(model)

    def run(batch: list[int]) -> dict[int, torch.Tensor]:
        ids, mask = pad_left([passages[index] for index in batch], device)
        cache = DynamicCache(config=model.config) if last == 1 else None
        logits = padded_logits(model, ids, mask, cache)
        return {
            index: rows[-len(passages[index]) :][-(last or 0) :].cpu()
            for index, rows in zip(batch, logits, strict=True)
        }

    found = {
        i: rows
        for part in in_batches(list(map(len, passages)), run, device, tokens=None if last == 1 else 320)
        for i, rows in part.items()
    }
    return [found[index] for index in range(len(passages))]


def mean_kl(before: Sequence[torch.Tensor], after: Sequence[torch.Tensor]) -> float:
    total = 0.0
    for pair in zip(before, after, strict=True):
        old, new = (logits.log_softmax(-1, dtype=torch.float32) for logits in pair)
        total += float(new.neg_().add_(old).mul_(old.exp_()).nan_to_num_(nan=0.0).sum())
    return max(0.0, total / sum(map(len, before)))
