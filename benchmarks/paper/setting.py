"""The model, data and scale of a run."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from benchmarks.paper.baselines import CHAIN_KEYS, SIMILAR_INPUTS
from pree_hf.audit.examples import Example
from pree_hf.audit.tuning import Training
from pree_hf.errors import InputError
from pree_hf.keygen.config import Prompt
from pree_hf.models.loading import load_for_editing

_SHORT_CHARACTERS = 240


@dataclass(frozen=True)
class Setting:
    model: str
    device: str
    seed: int
    # The key counts of Table 1 and of Table 3.
    keys: int
    more_keys: tuple[int, ...]
    prompts: dict[str, list[Prompt]]
    prefixes: list[str] | None
    preserved: list[str]
    held_out: list[str]
    alpaca: list[Example]
    ordinary: int
    tunings: dict[str, list[Example]]
    training: Training
    starts: int | None
    task_files: Path | None
    questions: int | None

    def __post_init__(self) -> None:
        """Refuse now what would fail hours into the run."""
        for kind, needed in (("place", max(2 * self.keys, *self.more_keys)), ("name", self.keys)):
            if len(self.prompts[kind]) < needed:
                raise InputError(
                    f"The CounterFact file has {len(self.prompts[kind])} {kind} prompts, and {needed} are "
                    "needed. Give more records, or lower --keys and --more-keys."
                )
        needed = self.ordinary + CHAIN_KEYS + SIMILAR_INPUTS
        if len(self.short_examples) < needed:
            raise InputError(
                f"The baselines need {needed} Alpaca examples of up to {_SHORT_CHARACTERS} characters, and "
                f"there are {len(self.short_examples)}. Give more, or lower --ordinary."
            )

    @cached_property
    def short_examples(self) -> list[Example]:
        """For the baselines. They come from Alpaca's end, and the thief's examples from its start."""
        short = {one.prompt: one for one in self.alpaca if len(one.prompt + one.reply) <= _SHORT_CHARACTERS}
        return list(short.values())[::-1]

    def load(self) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        """A fresh copy of the unedited model."""
        return load_for_editing(self.model, device_map=self.device)
