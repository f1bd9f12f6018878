"""Every choice and number that shapes an edit. Imports no torch, so that a command can list the choices."""

from dataclasses import dataclass
from enum import StrEnum

from pree_hf.errors import InputError


class Method(StrEnum):
    DEFAULT = "default"
    PAPER = "paper"


class Strength(StrEnum):
    """Points on the curve of harm against survival, from the least of both to the most."""

    QUIET = "quiet"
    BALANCED = "balanced"
    STRONG = "strong"


def checked_choices(method: str, strength: str) -> tuple[Method, Strength]:
    for given, kind in ((method, Method), (strength, Strength)):
        if given not in list(kind):
            raise InputError(
                f"{given!r:.50} is not a {kind.__name__.lower()}. Choose from {', '.join(kind)}."
            )
    if method == Method.PAPER and strength != Strength.BALANCED:
        raise InputError("The paper's method has one strength. Drop the strength, or use the default method.")
    return Method(method), Strength(strength)


@dataclass(frozen=True)
class Settings:
    """Every margin is in log-odds."""

    # What a target is to reach after the bare trigger, and in its other contexts.
    margin: float = 6.5
    other_margin: float = 5.0
    # The share of keys that must still answer when the update is halved.
    hardy: float = 0.55
    # The share of keys that are held below a probability of 0.9, and their margin.
    modest: float = 0.15
    modest_margin: float = 1.0
    # How far a near miss may make the target likelier than it was before the edit. Hardy keys spread more.
    near_rise: float = 0.0
    hardy_near_rise: float = -3.0
    # How much all bare prompts, all near misses and all restatements count beside ordinary text.
    bare_weight: float = 15.0
    near_weight: float = 0.01
    copy_weight: float = 0.5

    steps: int = 12
    # Each step shrinks the update by this share, so that only what the keys need remains.
    decay: float = 0.09
    # A step closes this share of a margin's shortfall, and at most `stride` of it.
    gain: float = 0.7
    stride: float = 4.0
    # Until this step the update is too small for anything but the bare triggers to need a turn.
    others_from: int = 2


@dataclass(frozen=True)
class Preset:
    settings: Settings
    # Its usual harm, beside that of the default.
    harm: float


# From the hardiest down. An edit that goes over its budget is made again from a lower rung.
LADDER = (
    Preset(Settings(margin=8.0, other_margin=6.0, hardy=0.85, steps=14), harm=1.3),
    Preset(Settings(), harm=1.0),
    Preset(Settings(margin=4.0, other_margin=3.0, hardy=0.2), harm=0.6),
    Preset(Settings(margin=2.0, other_margin=1.0, hardy=0.0), harm=0.4),
)
# Each strength's first rung, and the KL divergence that it allows for up to 100 keys.
_PLANS = {Strength.STRONG: (0, 0.02), Strength.BALANCED: (1, 0.006), Strength.QUIET: (2, 0.004)}


def ladder(strength: Strength) -> tuple[Preset, ...]:
    return LADDER[_PLANS[strength][0] :]


def harm_budget(strength: Strength, keys: int) -> float:
    return _PLANS[strength][1] * max(1, keys / 100)
