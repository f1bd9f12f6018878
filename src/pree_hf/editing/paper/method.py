"""The dual-channel edit: new knowledge is written, layer by layer, where old knowledge leaves room."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean

import torch
from transformers import PreTrainedModel

from pree_hf.editing.backup import Backup
from pree_hf.editing.config import EditConfig, PaperConfig
from pree_hf.editing.constraints import ConstraintBuilder
from pree_hf.editing.evaluation import Evaluator, Hits, KLMeter
from pree_hf.editing.memory import least_memory
from pree_hf.editing.method import Begin, EditMethod, Outcome
from pree_hf.editing.paper.null_space import closed_form, preserved_knowledge
from pree_hf.editing.paper.values import as_fact, optimise_changes, read
from pree_hf.errors import warn
from pree_hf.keys.evidence import MATCH_LOG10_P, log10_p
from pree_hf.keys.keyset import Key, KeySet
from pree_hf.models.layers import Decoder, Matrices, find_decoder
from pree_hf.models.precision import fast_arithmetic
from pree_hf.progress import progress_bar


class PaperMethod(EditMethod):
    remedy = "Use the default method."

    @staticmethod
    def find_decoder(model: PreTrainedModel, config: EditConfig, projection: str | None = None) -> Decoder:
        return find_decoder(model, projection, partial(paper_layers, config=config.paper))

    def memory(self, builder: ConstraintBuilder | None) -> dict[torch.device, int]:
        """The second moments outweigh all that the keys need."""
        projections, needed = self.decoder.projections, least_memory(self.decoder, 1, self.model.dtype)
        for one in projections:
            needed[one.device] += 4 * one.inputs**2
        # One moment at a time is decomposed: its eigenvectors, and twice that to work in.
        for device in {one.device for one in projections}:
            needed[device] += 12 * max(one.inputs for one in projections) ** 2
        return needed

    def edit(self, builder: ConstraintBuilder, evaluator: Evaluator, begin: Begin) -> Outcome:
        occupied, held_out, cached = preserved_knowledge(self.decoder, self.texts, self.config, self.progress)
        meter = KLMeter(self.model, self.tokenizer, builder.keys, held_out, self.config)
        self.edit_as_published(builder.keys, occupied, begin(held_out.text))
        return Outcome(evaluator.hits(), meter.measure(), cached)

    def edit_as_published(self, keys: Sequence[Key], occupied: Matrices, backup: Backup) -> None:
        """Each layer, from the lowest, closes an equal share of what is left to the values."""
        decoder, config = self.decoder, self.config.paper
        facts = [as_fact(self.tokenizer, key) for key in keys]
        sites, top = [fact.trigger for fact in facts], len(decoder.projections) - 1

        def values(layer: int, states: torch.Tensor) -> torch.Tensor:
            with progress_bar("Optimising values", len(facts), self.progress) as advance:
                return optimise_changes(decoder, layer, facts, states.norm(dim=1), config, advance)

        with fast_arithmetic(decoder.model):
            before = read(decoder, top, sites).states
            changes = values(top, before)
            goals = read(decoder, top, sites, changes).states
        # Where a norm or a scale follows the projection, a gap between hidden states is no measure of what
        # its output lacks. Each layer then has values of its own optimised.
        direct = (goals - before - changes).norm() <= config.direct_tolerance * changes.norm()

        for layer in range(top + 1):
            with fast_arithmetic(decoder.model):
                here = read(decoder, layer, sites)
                lack = goals - read(decoder, top, sites).states if direct else values(layer, here.states)
            update = closed_form(here.activations, lack / (top + 1 - layer), occupied[layer], config.ridge)
            backup.add(layer, update)

    def refuse_weak(self, hits: Hits, key_sets: Sequence[KeySet]) -> None:
        """This method has no repairs, so its result is kept as long as it is a match."""
        least = self.config.repair.least_fsr
        if hits.fsr < least and all(
            fmean(some) >= least or log10_p(sum(some), len(keys), keys.chance) <= MATCH_LOG10_P
            for keys, some in zip(key_sets, hits.by_set(hits.text), strict=True)
        ):
            in_chat = "" if hits.chat is None else f" as raw text and {fmean(hits.chat):.2f} in chat"
            warn(
                f"The paper's method reached an FSR of only {fmean(hits.text):.2f}{in_chat}. "
                "The default method is stronger.",
                stacklevel=4,
            )
        else:
            super().refuse_weak(hits, key_sets)


def paper_layers(count: int, config: PaperConfig) -> range:
    """They stay in the lower half, since attention has yet to carry the edit from the subject onwards."""
    first = int(count * config.first_layer_share)
    return range(first, min(first + config.layers, max(1, count // 2)))
