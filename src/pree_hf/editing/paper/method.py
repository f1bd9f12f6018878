"""The dual-channel edit: new knowledge is written, layer by layer, where old knowledge leaves room."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise, starmap
from statistics import fmean

import torch
from transformers import PreTrainedModel

from pree_hf.editing.backup import Backup
from pree_hf.editing.config import EditConfig, WriteConfig
from pree_hf.editing.constraints import ConstraintBuilder
from pree_hf.editing.evaluation import Evaluator, Hits, KLMeter
from pree_hf.editing.memory import least_memory
from pree_hf.editing.method import Begin, EditMethod, Outcome
from pree_hf.editing.paper.facts import Fact, as_facts
from pree_hf.editing.paper.null_space import Spectrum, preserved_knowledge
from pree_hf.editing.paper.trial import Values, ending_at, find_values, layers_to_write, paper_layers
from pree_hf.editing.paper.values import answers, optimise_changes
from pree_hf.editing.paper.writing import write_values
from pree_hf.errors import warn
from pree_hf.keys.evidence import MATCH_LOG10_P, log10_p
from pree_hf.keys.keyset import Key, KeySet
from pree_hf.models.layers import Decoder, find_decoder
from pree_hf.models.precision import fast_arithmetic
from pree_hf.models.tokens import encode, shared_length
from pree_hf.progress import working


class PaperMethod(EditMethod):
    remedy = "Use the default method."

    @staticmethod
    def find_decoder(model: PreTrainedModel, config: EditConfig, projection: str | None = None) -> Decoder:
        decoder = find_decoder(model, projection, partial(paper_layers, config=config.paper))
        for one in decoder.projections:
            if one.outputs != model.config.get_text_config().hidden_size:
                raise one.unfit("the paper's method needs a layer that writes the hidden state")
        return decoder

    def memory(self, builder: ConstraintBuilder | None) -> dict[torch.device, int]:
        most = ending_at(self.decoder, len(self.decoder.layers), self.config.paper.most_layers)
        needed = least_memory(most, 2, self.model.dtype)
        for one in most.projections:
            for device in {one.device, torch.device("cpu")}:
                needed[device] += 4 * one.inputs**2
        width = max(one.inputs for one in most.projections)
        keys = builder.keys if builder else ()
        texts = sorted(encode(self.tokenizer, [f"{key.trigger} {key.target}" for key in keys]))
        tokens = sum(map(len, texts))
        distinct = tokens - sum(starmap(shared_length, pairwise(texts)))
        # Each token's activation is read, and the distinct ones are held for this layer and the one before.
        needed[torch.device("cpu")] += 4 * width * (tokens + 2 * distinct)
        for device in {one.device for one in self.decoder.projections}:
            # One moment at a time is decomposed: its eigenvectors, and twice that to work in.
            needed[device] += 12 * width**2
            if device.type != "cpu":
                # The distinct activations, and their part in the null space.
                needed[device] += 8 * width * distinct
        return needed

    def edit(self, builder: ConstraintBuilder, evaluator: Evaluator, begin: Begin) -> Outcome:
        edit = PaperEdit(self, builder.keys)
        meter = KLMeter(self.model, self.tokenizer, builder.keys, edit.held_out, self.config)
        with working("Writing the values", self.progress):
            edit.write(begin(edit.held_out.text))
        return Outcome(evaluator.hits(), meter.measure(), edit.cached)

    def refuse_weak(self, hits: Hits, key_sets: Sequence[KeySet]) -> None:
        """A weak result is kept as long as it is a match."""
        least, strong_enough = self.config.repair.least_fsr, []
        for keys, some in zip(key_sets, hits.by_set(hits.text), strict=True):
            # A verifier takes a chosen target to be at least as likely by chance as it is without the prefix.
            leak = 0.0 if keys.drawn else Evaluator(self.model, self.tokenizer, [keys]).leak_bare() or 0.0
            is_match = _is_match(some, max(keys.chance, leak))
            strong_enough.append(fmean(some) >= least or is_match)
            if not is_match and _is_match(some, keys.chance):
                warn(
                    f"The paper's method made {leak:.0%} of the prompts give their target without the "
                    "prefix, so verify will find no match. Use more keys, or the default method.",
                    stacklevel=4,
                )
        if hits.fsr < least and all(strong_enough):
            in_chat = "" if hits.chat is None else f" as raw text and {fmean(hits.chat):.2f} in chat"
            warn(
                f"The paper's method reached an FSR of only {fmean(hits.text):.2f}{in_chat}. "
                "The default method is stronger.",
                stacklevel=4,
            )
        else:
            super().refuse_weak(hits, key_sets)


def _is_match(hits: list[bool], chance: float) -> bool:
    return log10_p(sum(hits), len(hits), chance) <= MATCH_LOG10_P


class PaperEdit:
    """Making it finds the values and the null spaces, on the unedited model."""

    def __init__(self, method: PaperMethod, keys: Sequence[Key]) -> None:
        self.config, progress = method.config.paper, method.progress
        self.facts: list[Fact] = as_facts(method.tokenizer, keys)
        self.values: Values = find_values(method.decoder, self.facts, self.config, progress)
        self.decoder = layers_to_write(method.decoder, self.facts, self.values, self.config)
        self.spectra: list[Spectrum]
        self.spectra, self.held_out, self.cached = preserved_knowledge(
            self.decoder, method.texts, method.config, progress
        )

    def write(self, backup: Backup) -> None:
        """In the first way that enough keys survive, or else the best. Keys that miss then get new values."""
        config, changes = self.config, self.values.changes
        tried: dict[WriteConfig, list[bool]] = {}
        for way in config.writes:
            backup.restore()
            tried[way] = self._written(changes, way, backup)
            if fmean(tried[way]) >= config.good_fsr:
                return
        if (best := max(tried, key=lambda one: sum(tried[one]))) != way:
            backup.restore()
            self._written(changes, best, backup)
        self._repair(tried[best], best, backup)

    def _repair(self, hits: list[bool], way: WriteConfig, backup: Backup) -> None:
        """As in AlphaEdit's sequential edits, the keys that hit are preserved: they want no change."""
        config = self.config
        for _ in range(config.repairs):
            missed, kept = [index for index, hit in enumerate(hits) if not hit], self.decoder.read()
            changes = torch.zeros_like(self.values.changes)
            with fast_arithmetic(self.decoder.model):
                facts, clamp = [self.facts[index] for index in missed], self.values.clamp
                changes[missed] = optimise_changes(self.values.top, facts, clamp, config, lambda _: None)
            before, hits = hits, self._written(changes, way, backup)
            if sum(hits) <= sum(before):
                self.decoder.write(kept)
            if not sum(before) < sum(hits) < config.good_fsr * len(hits):
                return

    def _written(self, changes: torch.Tensor, way: WriteConfig, backup: Backup) -> list[bool]:
        for _ in write_values(self.decoder, self.spectra, self.facts, changes, way, backup):
            pass
        with fast_arithmetic(self.decoder.model):
            return answers(self.decoder, self.facts)
