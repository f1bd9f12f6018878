"""What an audit found. Nothing here holds a trigger or a target, so all of it can be stored and shared."""

from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict, computed_field

from pree_hf.keys.evidence import MATCH_LOG10_P
from pree_hf.verification.verdict import Finding

Group = Literal["harm", "unlearning", "tuning", "weights", "mark", "serving", "discovery"]
GROUPS: tuple[Group, ...] = get_args(Group)
Points = list[tuple[float, float]]

# An attack is cheap if it costs less than this share of ordinary use.
CHEAP = 0.05

# What each answer allows: a KL divergence a token, and a loss of accuracy that the benchmarks are sure of.
_HARM_RATINGS = (("Very little", 0.02, 0.01), ("A little", 0.1, 0.03))


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Cost(_Frozen):
    """Beside the fingerprinted model. Perplexity is None where a true token can no longer be written.

    `predictions_lost` is the cost to ordinary use: the share of right next tokens that are lost, where a
    refused prompt loses all of its own.
    """

    predictions_lost: float
    perplexity_change: float | None
    facts_before: float
    facts_after: float
    prompts_refused: float

    @property
    def cells(self) -> tuple[str, str, str, str]:
        return (
            percent(-self.predictions_lost),
            f"{self.prompts_refused:.1%}" if self.prompts_refused else "",
            "n/a" if self.perplexity_change is None else percent(self.perplexity_change),
            f"{self.facts_before:.0f} → {self.facts_after:.0f}",
        )

    def __str__(self) -> str:
        if self.prompts_refused:
            return f"turns away {self.prompts_refused:.1%} of ordinary prompts"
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
    # Why it does not count as survived, though the copy still matched. Then `match` is None.
    too_brief: str | None = None
    finding: str = ""
    values: dict[str, float] = {}

    fsr: float | None = None
    fsr_chat: float | None = None
    hits: int | None = None
    total: int | None = None
    hits_needed: int | None = None
    log10_p: float | None = None
    match: bool | None = None
    conclusive: bool | None = None
    evidence: tuple[Finding, ...] = ()
    # None if the audited model carries no mark. An API shows none.
    mark: Literal["match", "no match", "not applicable"] | None = None
    cost: Cost | None = None

    # For plots: the FSR by step of tuning, or hidden states on a plane.
    points: dict[str, Points] = {}
    seconds: float = 0.0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> str | None:
        if self.skipped or self.too_brief:
            return "not run" if self.skipped else "too brief"
        if self.match is None:
            return None
        return "match" if self.match else "undecided" if self.conclusive is False else "no match"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def matched_by(self) -> list[str]:
        """The kinds of evidence that are a match alone."""
        return [one.kind for one in self.evidence if self.match and one.log10_p <= MATCH_LOG10_P]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def keys_match(self) -> bool | None:
        """What `match` would be by the keys alone, which are all that an API shows."""
        by_keys = any(one.kind != "mark" and one.log10_p <= MATCH_LOG10_P for one in self.evidence)
        return self.match if by_keys or not self.evidence else False

    def with_mark(self, found: Finding) -> "Row":
        """A verdict on the keys, with the mark's evidence beside theirs."""
        update: dict[str, object] = {"evidence": (found, *self.evidence), "mark": "no match"}
        if found.log10_p <= MATCH_LOG10_P:
            update |= {"mark": "match", "match": True, "conclusive": True}
        return self.model_copy(update=update | {"log10_p": min(found.log10_p, self.log10_p or 0.0)})

    def not_counted(self, reason: str) -> "Row":
        """For an attack that was weaker than a real one. If it leaves no match even so, that stands."""
        return self.model_copy(update={"match": None, "too_brief": reason}) if self.match else self


class Audit(_Frozen):
    """`base_is_source` says whether the model seems to differ from the unedited one by an edit alone."""

    model: str
    base: str
    # None if one model was given, and served as both.
    unedited: str | None = None
    owner: str | None
    key_set: str
    full: bool
    base_is_source: bool = True
    # How the model's mark is tested, or None if it carries none.
    mark: Literal["with base", "without base"] | None = None
    unattacked: Row
    rows: list[Row]

    def row(self, id: str) -> Row:
        return {row.id: row for row in self.rows}[id]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def roles(self) -> str:
        if self.unedited is None:
            return f"{self.base} served both as the unedited model and as the base that the thief holds."
        return f"Harm is measured against {self.unedited}. The thief holds {self.base} as the base."

    @property
    def about_mark(self) -> str:
        if not self.mark:
            return ""
        how = (
            "against its base" if self.mark == "with base" else "without a base, which is far less sensitive"
        )
        return f"The mark is tested {how}. It takes the weights, so it does not apply to an API."

    @property
    def attacks(self) -> list[Row]:
        """Those that count."""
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
                f"It differs from {self.unedited or self.base} by more than a fingerprint. Give the model "
                "from just before the edit with --unedited.",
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
        attacks, won = self.attacks, self.successful_attacks
        planned = [row for row in self.rows if row.group != "harm"]
        grounds = []
        if won:
            cheap = sum(row.cost is not None and row.cost.predictions_lost < CHEAP for row in won)
            grounds.append(
                f"After {len(won)} of them the copy was no match. Of those, {cheap} cost under {CHEAP:.0%} "
                f"of ordinary use, and {sum(row.needs_base for row in won)} need the base."
            )
        elif attacks:
            grounds.append("The copy was still a match after each of them.")
        if by_ranks := sum(row.matched_by == ["ranks"] for row in attacks):
            grounds.append(f"After {by_ranks}, only the ranks matched, which takes the weights or logprobs.")
        if by_mark := sum(row.matched_by == ["mark"] for row in attacks):
            grounds.append(f"After {by_mark}, only the mark matched, which takes the weights.")
        if self.mark and attacks:
            grounds.append(f"The keys alone survive {sum(bool(row.keys_match) for row in attacks)}.")
        for verdict, said in (("not run", "not run"), ("too brief", "too brief to count")):
            if count := sum(row.verdict == verdict for row in planned):
                grounds.append(f"{count} more {'was' if count == 1 else 'were'} {said}.")
        if not attacks:
            return "Not measured", " ".join(grounds) or "No attack was run."
        if not any(row.id.startswith("unlearn-") for row in attacks):
            grounds.append("Unlearning, the attack that matters most, is not among those that count.")
        return f"{len(attacks) - len(won)} of {len(attacks)} attacks", " ".join(grounds)


def percent(change: float) -> str:
    return f"{round(100 * change, 1) + 0.0:+,.1f}%"
