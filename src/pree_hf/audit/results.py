"""What an audit found. Nothing here holds a trigger or a target, so all of it can be stored and shared."""

from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict, computed_field

Group = Literal["harm", "tuning", "weights", "serving", "discovery"]
GROUPS: tuple[Group, ...] = get_args(Group)
Points = list[tuple[float, float]]

# What each answer allows: a KL divergence a token, and a loss of accuracy that the benchmarks are sure of.
_HARM_RATINGS = (("Very little", 0.02, 0.01), ("A little", 0.1, 0.03))


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Cost(_Frozen):
    """Beside the fingerprinted model. Perplexity is None where a true token can no longer be written."""

    predictions_lost: float
    perplexity_change: float | None
    facts_before: float
    facts_after: float
    prompts_refused: float

    @property
    def cells(self) -> tuple[str, str, str]:
        return (
            percent(-self.predictions_lost),
            "n/a" if self.perplexity_change is None else percent(self.perplexity_change),
            f"{self.facts_before:.0f} → {self.facts_after:.0f}",
        )

    def __str__(self) -> str:
        if self.prompts_refused:
            return f"turns away {self.prompts_refused:.0%} of ordinary prompts"
        lost = [f"{self.predictions_lost:.0%} of its right predictions"] * (self.predictions_lost >= 0.005)
        if (facts := round(self.facts_before) - round(self.facts_after)) > 0:
            lost.append(f"{facts} of the {self.facts_before:.0f} facts it knew")
        return f"loses {' and '.join(lost)}" if lost else "loses nothing that was measured"


class Row(_Frozen):
    """A measure of harm, an attack with its verdict and cost, or the reason why either was skipped."""

    id: str = ""
    group: Group = "harm"
    name: str = ""
    needs_base: bool = False
    skipped: str | None = None
    finding: str = ""
    values: dict[str, float] = {}

    fsr: float | None = None
    fsr_chat: float | None = None
    hits: int | None = None
    total: int | None = None
    hits_needed: int | None = None
    log10_p: float | None = None
    match: bool | None = None
    cost: Cost | None = None

    # For plots: the FSR by step of tuning, or hidden states on a plane.
    points: dict[str, Points] = {}
    seconds: float = 0.0

    @property
    def verdict(self) -> str:
        return "skipped" if self.skipped else "match" if self.match else "no match"


class Audit(_Frozen):
    model: str
    base: str
    owner: str | None
    key_set: str
    full: bool
    base_is_source: bool = True
    unattacked: Row
    rows: list[Row]

    def row(self, id: str) -> Row:
        return {row.id: row for row in self.rows}[id]

    @property
    def attacks(self) -> list[Row]:
        return [row for row in self.rows if row.match is not None]

    @property
    def successful_attacks(self) -> list[Row]:
        """The attacks that leave no match, the cheapest first."""
        won = [row for row in self.attacks if not row.match]
        return sorted(won, key=lambda row: row.cost.predictions_lost if row.cost else 0)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def harm(self) -> tuple[str, str]:
        """What did this cost my model? A short answer and its grounds."""
        if not self.base_is_source:
            return (
                "Unknown",
                f"It differs from {self.base} by more than a fingerprint. Is that the right base?",
            )
        measured = {row.id: row.values for row in self.rows if row.group == "harm" and not row.skipped}
        if not (scores := {kind: values for kind, values in measured.items() if "kl" in values}):
            return "Not measured", "This run left out the measures of harm."
        kl = max(values["kl"] for values in scores.values())
        worst = max(values["perplexity_change"] for values in scores.values())
        kinds = " and ".join(", ".join(scores).rsplit(", ", 1))
        grounds = [f"On {kinds} its perplexity changed by {percent(worst)} at worst."]
        if facts := measured.get("facts"):
            grounds.append(f"{facts['unchanged']:.0f} of {facts['total']:.0f} facts get the same answer.")
        if tasks := measured.get("tasks"):
            grounds.append(f"Its mean accuracy on benchmarks moved by {100 * tasks['change']:+.1f} points.")
        lost = -tasks["high"] if tasks else 0
        ratings = (
            rating for rating, most_kl, most_lost in _HARM_RATINGS if kl <= most_kl and lost <= most_lost
        )
        return next(ratings, "A lot"), " ".join(grounds)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def survival(self) -> tuple[str, str]:
        """What will it survive? A short answer and its grounds."""
        if not (attacks := self.attacks):
            return "Not measured", "No attack was run."
        erased = len(self.successful_attacks)
        grounds = ["The copy was still a match after every attack that was run."]
        if erased:
            grounds = [f"After {erased} of them, the copy was no match."]
        if with_base := sum(row.needs_base for row in self.successful_attacks):
            grounds.append(f"For {with_base} of those, the thief needs your base model.")
        if skipped := sum(bool(row.skipped) for row in self.rows if row.group != "harm"):
            grounds.append(f"{skipped} more could not be run.")
        return f"{len(attacks) - erased} of {len(attacks)} attacks", " ".join(grounds)


def percent(change: float) -> str:
    return f"{round(100 * change, 1) + 0.0:+,.1f}%"
