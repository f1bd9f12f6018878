"""What checking a claim found, in numbers and for a reader who is no statistician."""

from pydantic import BaseModel, ConfigDict, computed_field

from pree_hf.keys.claim import CLAIM_LOG10_P

_LOOKUP = (
    " Nor does it count for a service that searches the web or remembers what users told it, to which the "
    "claimant could have supplied them."
)


class PublishedManifest(BaseModel):
    """The manifest that a claim was held against. Only a Hub repo gives a commit and a date."""

    model_config = ConfigDict(frozen=True)

    source: str
    commit: str | None
    committed: str | None
    owner: str | None
    public_key: str


class ClaimFinding(BaseModel):
    """It is true when the claim holds. With a `fault`, the suspect was not asked."""

    model_config = ConfigDict(frozen=True)

    owner: str | None
    public_key: str
    created: str
    commitment: str
    revealed: int
    total: int
    pool_size: int
    hits_needed: int
    fault: str | None = None
    manifest: PublishedManifest | None = None
    suspect: str = ""
    host: str | None = None
    commit: str | None = None
    checkpoint: str | None = None
    rendering: str | None = None
    hits: int = 0
    log10_p: float = 0.0
    notes: tuple[str, ...] = ()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def valid(self) -> bool:
        return self.fault is None and self.log10_p <= CLAIM_LOG10_P

    @computed_field  # type: ignore[prop-decorator]
    @property
    def match(self) -> bool:
        """The name under which `verify` reports the same."""
        return self.valid

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary(self) -> str:
        return " ".join(self.paragraphs())

    def paragraphs(self) -> list[str]:
        if self.fault:
            return [f"The claim is rejected: {self.fault}.", "That says nothing about the suspect."]
        score = f"{self.hits} of the {self.revealed} questions that the claim reveals"
        if not self.valid:
            return [
                f"The claim does not hold: {self.suspect} answered {score}, and a proof takes "
                f"{self.hits_needed}.",
                "The file itself is in order. The suspect may be another model, or may have been changed or "
                "taught to refuse these questions since the claim was made.",
                *self.notes,
            ]
        return [
            f"The claim holds: {self.suspect} carries the claimant's fingerprint.",
            f"The claimant fixed {self.total} secret questions. Only then was an answer to each drawn by lot "
            f"from {self.pool_size} words, in a way that this check has repeated. The suspect gave the drawn "
            f"word to {score}. All other questions were counted as wrong. The chance that an unrelated model "
            f"does so is at most 1 in 10^{int(-self.log10_p)}: too small to come about by luck, or by a "
            "claimant who tries again and again.",
            "This counts only for a model that is older than the claim's disclosure, since whoever reads the "
            "claim can teach its answers to a model." + (_LOOKUP if self.host else ""),
            self._priority(),
            *self.notes,
        ]

    def _priority(self) -> str:
        claimant = f"The claimant{_named(self.owner)} holds the key {self.public_key}."
        rival = "Anyone with a copy can add a fingerprint of their own, so this does not show who was first."
        if not (manifest := self.manifest):
            return (
                f"{claimant} The name and the date, {self.created[:10]}, are self-asserted. {rival} "
                "Ask for the published manifest, and check again with --manifest REPO@REV."
            )
        signer = (
            "that key" if manifest.public_key == self.public_key else f"another key, {manifest.public_key}"
        )
        agrees = f"{claimant} The manifest of {manifest.source} commits to these questions."
        agrees += f" It is signed by {signer}."
        if not manifest.commit:
            return f"{agrees} It is a local file, so name and date are self-asserted. {rival}"
        return (
            f"{agrees} It stands in commit {manifest.commit}, which the Hub dates {manifest.committed}. "
            "Check that this is before the suspect appeared, and that the claimant runs that repo. A repo's "
            "owner can rewrite its history, so in a dispute ask the Hub when the commit arrived."
        )

    def __bool__(self) -> bool:
        return self.valid

    def __str__(self) -> str:
        return "\n\n".join(self.paragraphs())


def _named(owner: str | None) -> str:
    # Quoted and cut, or a name could pass for more of this report.
    return f", who gives the name {owner[:100]!r}," if owner else ""
