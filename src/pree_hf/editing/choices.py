"""What a user can choose about an edit. Imports no torch, so that the command line can list the choices."""

from enum import StrEnum


class Method(StrEnum):
    DEFAULT = "default"
    PAPER = "paper"


class Strength(StrEnum):
    """Points on the curve of harm against survival, from the least of both to the most."""

    QUIET = "quiet"
    BALANCED = "balanced"
    STRONG = "strong"
