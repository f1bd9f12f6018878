"""What a user can choose about an edit. Imports no torch, so that the command line can list the choices."""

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
