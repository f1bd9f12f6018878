"""What an edit achieved and what it cost, measured on the weights as they will be saved."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """Holds no secret. A measure that does not apply is None."""

    total: int
    hits: int
    fsr: float
    # By user message alone, for a chat model.
    fsr_chat: float | None
    # Mean KL divergence a token, in nats, on texts that were not calibrated on.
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
