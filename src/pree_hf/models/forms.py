"""Telling from their names which checkpoints are forms of one model, and which form is best."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

from pree_hf.models.checkpoints import WEIGHTS, Checkpoint, each_gguf_part

_QUANTISATION = re.compile(r"(?i)(?<![a-z0-9])(?:UD-)?(?:[IT]?Q|BF|FP?|MXFP)([0-9]{1,2})(?:_[a-z0-9]{1,3})*")
_SHARD = re.compile(r"[-_][0-9]{1,9}(-of-[0-9]{1,9})?(?=\.(safetensors|bin)$)|-[0-9]{5}-of-[0-9]{5}")
_STEP = re.compile(r"(?i)(?:^|/)(?:checkpoint|global_step|step|epoch)[-_]?([0-9]{1,12})(?=/)")
# Eight bits keep a fingerprint about as well as sixteen, in half the bytes.
_BITS = (8, 16, 6, 5, 32, 4, 3, 2, 1)


def forms_of_each(checkpoints: Iterable[Checkpoint]) -> list[list[Checkpoint]]:
    """The forms of each model, the best first."""
    forms: defaultdict[str, list[Checkpoint]] = defaultdict(list)
    for one in checkpoints:
        forms[model_of(one)].append(one)
    return [sorted(some, key=_rank) for some in forms.values()]


def model_of(checkpoint: Checkpoint) -> str:
    """The same for the formats, quantisations and training steps of one model, as far as names tell."""
    path = _STEP.sub("", checkpoint.path).lstrip("/")
    if checkpoint.kind == "gguf":
        return re.sub(r"[\W_]+", "", _QUANTISATION.sub("", without_shard(path))).lower()
    if checkpoint.kind == "weights" and checkpoint.filename not in WEIGHTS:
        return path
    return f"{checkpoint.kind} {path.removesuffix(checkpoint.filename)}"


def without_shard(name: str) -> str:
    return _SHARD.sub("", name)


def is_companion(path: str) -> bool:
    """Whether this GGUF file is named as a vision tower or an importance matrix, and so is no model."""
    name = posixpath.basename(path).lower()
    # Models that were quantised with such a matrix often have the word in their names too.
    quantised = any(int(bits) <= 8 for bits in _QUANTISATION.findall(name))
    return name.endswith(".gguf") and ("mmproj" in name or ("imatrix" in name and not quantised))


def _rank(checkpoint: Checkpoint) -> tuple[float, bool, int, int]:
    """The finished model before a training step, and a late step before an early one.

    Then a GGUF model that has all its parts, by its bits, and with equal bits by its size.
    """
    step = _STEP.search(checkpoint.path)
    age = -int(step[1]) if step else -float("inf")
    if checkpoint.kind != "gguf":
        return age, False, 0, 0
    bits = [int(one) for one in _QUANTISATION.findall(checkpoint.path) if int(one) in _BITS]
    size = _size_if_whole(checkpoint)
    return age, size is None, _BITS.index(bits[-1]) if bits else 0, -(size or 0)


def _size_if_whole(checkpoint: Checkpoint) -> int | None:
    """It stops at the first gap, since each of a repo's names may claim thousands of parts."""
    size = 0
    for number, part in enumerate(each_gguf_part(checkpoint.path)):
        if part not in checkpoint.source.files or (not number and part != checkpoint.path):
            return None
        size += checkpoint.source.size_of(part)
    return size
