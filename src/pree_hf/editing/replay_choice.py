"""Choosing how a model's last tokens are run again."""

from collections.abc import Sequence

from pree_hf.editing.prefix_cache import Prefill
from pree_hf.editing.replay import Replay
from pree_hf.models.layers import Decoder


def start_replay(decoder: Decoder, sequences: Sequence[Sequence[int]]) -> Replay:
    return Prefill(decoder, sequences)
