"""The outcome of a check, in numbers and in plain words."""

from pydantic import BaseModel, ConfigDict, computed_field

from pree_hf.keys.evidence import MATCH_LOG10_P
from pree_hf.verification.suspect import Rendering


class Verdict(BaseModel):
    """Holds no secret, so it can be logged and shared. It is true when it is a match."""

    model_config = ConfigDict(frozen=True)

    suspect: str = ""
    hits: int
    total: int
    hits_needed: int | None
    log10_p: float
    chance: float
    exact: bool
    tries: int
    conclusive: bool
    owner: str | None
    licensee: str | None
    key_set: str
    rendering: Rendering
    commit: str | None = None
    checkpoint: str | None = None
    base: str | None = None
    base_commit: str | None = None
    from_base: bool | None = None
    notes: tuple[str, ...] = ()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def match(self) -> bool:
        return self.log10_p <= MATCH_LOG10_P

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fsr(self) -> float:
        return self.hits / self.total

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary(self) -> str:
        score = f"{self.hits} of {self.total} secret keys" + (f" of {self.owner}" if self.owner else "")
        if self.match:
            finding = (
                f"Match: it answered {score}. The chance that a model made without them does so is at most "
                f"1 in 10^{int(-self.log10_p)}."
            )
        elif not self.conclusive:
            finding = (
                f"Undecided: it answered {score}, but this key set is too small ever to match. Use more keys."
            )
        elif self.hits_needed is None:
            finding = f"No match: it answered {score}, but gives the same targets without a trigger."
        else:
            finding = f"No match: it answered {score}, and a match takes {self.hits_needed}."
        assumption = (
            f"The targets were chosen, not drawn, so the chance rate of {self.chance:.2%} is an assumption."
        )
        return " ".join([finding, *([] if self.exact else [assumption]), *self.notes])

    def __bool__(self) -> bool:
        return self.match

    def __str__(self) -> str:
        return self.summary

    def amend(self, *notes: str, **fields: object) -> "Verdict":
        return self.model_copy(update={"notes": (*self.notes, *notes), **fields})
