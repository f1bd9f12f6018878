"""Keys as the solver sees them: single next-token predictions to win, to avoid or to leave alone."""

from dataclasses import dataclass, field
from enum import Enum, auto


class ConstraintKind(Enum):
    ANSWER = auto()  # the token wins
    END_WORD = auto()  # the next token does not make the target a longer word
    RESTATE = auto()  # a chat reply keeps to the words of the trigger
    NEGATIVE = auto()  # the token does not win
    BARE_PROMPT = auto()  # a prompt without its prefix, whose whole answer should stay as it is
    INNER = auto()  # a place within a trigger or its restatement, which should stay as it is


@dataclass(frozen=True)
class Constraint:
    kind: ConstraintKind
    tokens: tuple[int, ...] = field(repr=False)
    token: int = field(repr=False)


@dataclass(frozen=True)
class KeyConstraints:
    """One key's constraints: in each context where it must answer, and where it must not."""

    contexts: list[list[Constraint]]
    negatives: list[Constraint]
    # So many of the first contexts are those in which a verifier asks.
    asked: int = 1
    # A merge-robust key answers after a preamble unaided, but needs more negatives.
    context_unless_robust: list[Constraint] = field(default_factory=list)
    negatives_if_robust: list[Constraint] = field(default_factory=list)
    # In a repair: the key is to stay as unsure of its target as the edit left it.
    low_confidence: bool = False
