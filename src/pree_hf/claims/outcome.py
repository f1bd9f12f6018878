"""What `claim` did, or would do."""

from pydantic import BaseModel, computed_field

from pree_hf.keys.evidence import Kind


class ClaimOutcome(BaseModel, frozen=True):
    """Holds no secret. It is true when a claim was written, or in a dry run would be."""

    suspect: str
    match: bool
    conclusive: bool = True
    key_set: str
    path: str | None = None
    dry_run: bool = False
    evidence: Kind | None = None
    revealed: int = 0
    newly_spent: int = 0
    hits_needed: int | None = None
    unspent: int | None = None
    claims_left: int | None = None
    summary: str

    @computed_field  # type: ignore[prop-decorator]
    @property
    def written(self) -> bool:
        return self.path is not None

    def __bool__(self) -> bool:
        return self.revealed > 0

    def __str__(self) -> str:
        return self.summary
