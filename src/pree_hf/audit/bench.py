"""What attacks work with: the models, the thief's own means, and the verdict and cost of a result."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from transformers import PreTrainedModel

from pree_hf.audit import cache, texts
from pree_hf.audit.corpus import Corpus, Traffic
from pree_hf.audit.mark import CarriedMark, find_mark
from pree_hf.audit.quality import Quality, cost_of, quality_of
from pree_hf.audit.results import Row
from pree_hf.audit.server import Server
from pree_hf.audit.thief import WINDOW_TOKENS, Thief
from pree_hf.editing.config import MarkConfig
from pree_hf.errors import InputError, KeysError, ModelError, PreeError, warn
from pree_hf.marks.base import Bases
from pree_hf.models.chat import is_chat_model
from pree_hf.models.digest import identify_weights, weights_digest
from pree_hf.models.layers import decoder_layers
from pree_hf.models.loading import load_for_editing, plan_loading, without_transformers_bars
from pree_hf.models.precision import fast_arithmetic
from pree_hf.models.tokens import context_length
from pree_hf.storage import Location
from pree_hf.suspects.base import Rendering, Suspect
from pree_hf.suspects.local.untrusted import UntrustedSuspect
from pree_hf.tensors.base import Weights
from pree_hf.tensors.dequantizing import dequantize
from pree_hf.tensors.memory import weights_of
from pree_hf.verification.by_mark import KINDS
from pree_hf.verification.candidates import Candidate
from pree_hf.verification.judging import judge
from pree_hf.verification.verdict import Finding, Verdict

_OF_VERDICT = {"fsr", "hits", "total", "hits_needed", "log10_p", "match", "conclusive", "evidence"}
# As a share of its row's root mean square, the most that two marks and their rounding move a weight.
_MARKS_REACH = 3 * MarkConfig.size

NO_MODEL_TO_COMPARE = "Give the unedited model with --unedited, the public base with --base, or both."


class Bench:
    """Holds one working copy of the model, which is read again after an attack changes it.

    Harm is measured against the `unedited` model. The `base` is what the thief holds, and by default that of
    the mark. Where there is only one of the two, it serves as both.
    """

    def __init__(
        self,
        source: Location,
        unedited: Location | None,
        base: Location | None,
        candidates: Sequence[Candidate],
        bases: Bases,
        corpus: Corpus,
        device: str,
        progress: bool,
    ) -> None:
        self._source, self._device, self.corpus, self.progress = source, device, corpus, progress
        self._model: PreTrainedModel | None
        self._model, self.tokenizer = load_for_editing(source, device_map=device)
        self._attacked: Callable[[], PreTrainedModel | None] = lambda: None
        self._unattacked: dict[bool, Quality] = {}
        # For what several rows of one run would each work out.
        self.shared: dict[str, Any] = {}

        # Each set takes a pass over all its keys, so the one whose mark it carries is first asked alone.
        marked = find_mark(self.model, candidates, bases, base) if len(candidates) > 1 else None
        with fast_arithmetic(self.model, exact=True):
            files, every = self._files(self.model), [one.keys for one in candidates]
            verdict = (marked and judge(files, [marked.candidate.keys])) or judge(files, every)
        if not verdict:
            raise KeysError(f"{source} has no fingerprint of these keys to audit. {verdict}")
        self.candidate = next(one for one in candidates if one.keys.id == verdict.key_set)
        self.keys = self.candidate.keys
        self.mark = CarriedMark.find(self.model, self.candidate, bases, base)

        self.base_name, self._base = self._load_base(base, unedited)
        self.unedited_name, self._none_named = unedited or self.base_name, not (base or unedited)
        self.unedited = self._base if self.unedited_name == self.base_name else self._load(self.unedited_name)
        refuse_other_shape(self.model, self.unedited, f"The unedited model, {self.unedited_name},")
        for name, other in {self.unedited_name: self.unedited, self.base_name: self._base}.items():
            if not _other_shape(self.model, other) and self._judge(self._files(other), other):
                raise ModelError(f"{name} has the fingerprint too. Give the model from before the edit.")
        self._quality_before(chat_only=False)

        spelled = [texts.request_tokens(self.tokenizer, text) for text in texts.PROSE]
        keys = self.keys.commitment, len(self.candidate.unspent())
        self.folder = cache.folder_for(_identity(self.model), spelled, keys, self.mark and self.mark.identity)
        self.unedited_identity = _identity(self.unedited)
        self.base_identity = self.unedited_identity if self._base is self.unedited else _identity(self._base)
        self.thief = Thief(lambda: self.model, self.tokenizer, self.keys, self.folder, progress)

    def _load_base(
        self, base: Location | None, unedited: Location | None
    ) -> tuple[Location, PreTrainedModel]:
        if not base and self.mark and (own := self.mark.record.base):
            try:
                return own.name, self._load(own.name, own.commit)
            except PreeError as error:
                if not unedited:
                    raise InputError(
                        f"The mark's base cannot be loaded. {error} {NO_MODEL_TO_COMPARE}"
                    ) from None
                warn(f"The thief holds the unedited model, since the mark's base cannot be loaded. {error}")
        if not (name := base or unedited):
            raise InputError(NO_MODEL_TO_COMPARE)
        return name, self._load(name)

    def _load(self, source: Location, revision: str | None = None) -> PreTrainedModel:
        plan = plan_loading(source, revision, dequantize=dequantize)
        return load_for_editing(plan, device_map=self._device)[0]

    @property
    def model(self) -> PreTrainedModel:
        """The model as it is on disk. Not to be changed."""
        if self._model is None:
            if self._attacked():
                gc.collect()  # a cycle of references would keep it beside the next
            with without_transformers_bars():
                self._model = self._load(self._source)
        return self._model

    def take_model(self) -> PreTrainedModel:
        """The model, to change at will. Whoever asks next gets it read from disk again."""
        model, self._model = self.model, None
        self._attacked = weakref.ref(model)
        return model

    @property
    def base(self) -> PreTrainedModel:
        """Only the rows that use it fail if it does not fit."""
        refuse_other_shape(self.unedited, self._base, "The base")
        return self._base

    def load_related(self, source: Location, called: str) -> PreTrainedModel:
        other = self._load(source)
        refuse_other_shape(self.model, other, f"{called}, {source},")
        return other

    @cached_property
    def differs_by_edit_alone(self) -> bool:
        """From the unedited model, as far as can be told: an edit leaves the embeddings alone."""
        if self._none_named:
            # So does a LoRA, and nobody has said that the mark's base is the model that was edited.
            return identify_weights(self.unedited) == self.keys.weights
        return not relative_change(
            *(m.get_input_embeddings().weight.data for m in (self.model, self.unedited))
        )

    @cached_property
    def edited_layers(self) -> list[int]:
        """A thief knows them from the source. Without the true unedited model, the upper half stands in."""
        count = len(decoder_layers(self.model))
        changed = self.differs_by_edit_alone and changed_layers(self.model, self.unedited, _MARKS_REACH)
        return changed or list(range(count // 2, count))

    @cached_property
    def windows(self) -> torch.Tensor:
        """The thief's ordinary text."""
        return self.corpus.windows(self.tokenizer, min(WINDOW_TOKENS, context_length(self.unedited)))

    @cached_property
    def traffic(self) -> Traffic:
        return self.corpus.traffic(is_chat_model(self.tokenizer))

    @contextmanager
    def fast_arithmetic(self) -> Iterator[None]:
        with ExitStack() as modes:
            for model in (self.model, self.unedited, self._base):
                modes.enter_context(fast_arithmetic(model, exact=True))
            yield

    def server(self) -> Server:
        """A thief who serves a chat model has no need to offer raw text."""
        chat_only = is_chat_model(self.tokenizer)
        if chat_only and not self._matches_in_chat:
            raise ModelError("Even unattacked, the model is no match in chat. A thief need only serve it so.")
        return Server(self.model, self.tokenizer, chat_only=chat_only)

    @cached_property
    def _matches_in_chat(self) -> bool:
        return self._judge(Server(self.model, self.tokenizer, chat_only=True), self.model).match

    def score(self, server: Server, finding: str = "", **values: float) -> Row:
        """The verdict on an API that gives no logprobs, and what its thief paid."""
        row = self._scored(server, server, finding, values)
        return row.model_copy(update={"mark": "not applicable"}) if self.mark else row

    def score_files(self, model: PreTrainedModel, finding: str = "", **values: float) -> Row:
        """The verdict that `verify` would give on this copy, and what its thief paid."""
        return self.score_stored(model, weights_of(model), finding, **values)

    def score_stored(
        self, model: PreTrainedModel, stored: Weights, finding: str = "", **values: float
    ) -> Row:
        """The same for a copy whose files hold the matrices as `stored`. The keys are always asked."""
        suspect, server = self._files(model), Server(model, self.tokenizer)
        if not self.mark:
            return self._scored(suspect, server, finding, values)
        found = self.mark.test(stored).detection
        row = self._scored(suspect, server, finding, values, KINDS)
        return row.with_mark(Finding(kind="mark", log10_p=found.log10_p))

    def fsr_on_text(self, model: PreTrainedModel) -> float:
        with fast_arithmetic(model):
            return self._fsr(self._files(model), "text")

    @cached_property
    def unattacked_fsr_on_text(self) -> float:
        return self.fsr_on_text(self.model)

    def _scored(
        self, suspect: Suspect, server: Server, finding: str, values: dict[str, float], tries: int = 1
    ) -> Row:
        fsr_chat, before = None, self._quality_before(server.chat_only)
        with fast_arithmetic(server.model, exact=True):
            verdict = self._judge(suspect, server.model, tries)
            after = quality_of(server, self.traffic.held_out)
            if is_chat_model(self.tokenizer):
                fsr_chat = verdict.fsr if verdict.rendering == "chat" else self._fsr(suspect, "chat")
        found = verdict.model_dump(include=_OF_VERDICT)
        return Row(**found, fsr_chat=fsr_chat, cost=cost_of(after, before), finding=finding, values=values)

    def _quality_before(self, chat_only: bool) -> Quality:
        if chat_only not in self._unattacked:
            with fast_arithmetic(self.model, exact=True):
                server = Server(self.model, self.tokenizer, chat_only=chat_only)
                self._unattacked[chat_only] = quality_of(server, self.traffic.held_out)
        return self._unattacked[chat_only]

    def _files(self, model: PreTrainedModel) -> Suspect:
        return UntrustedSuspect(model, self.tokenizer)

    def _fsr(self, suspect: Suspect, rendering: Rendering) -> float:
        return fmean(map(bool, suspect.hits(self.candidate.unspent(), rendering)))

    def _judge(self, suspect: Suspect, model: PreTrainedModel, tries: int = 1) -> Verdict:
        with fast_arithmetic(model, exact=True):
            return judge(suspect, [self.keys], tries)


def _identity(model: PreTrainedModel) -> str:
    return cache.digest([weights_digest(model), model.config.to_diff_dict()])


def paired_weights(
    model: torch.nn.Module, other: torch.nn.Module
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each weight's name, and its value in both models, on the first one's device."""
    refuse_other_shape(model, other, "The other model")
    for name, weight in model.named_parameters():
        yield name, weight.data, other.get_parameter(name).data.to(weight.device)


def refuse_other_shape(model: torch.nn.Module, other: torch.nn.Module, called: str) -> None:
    if difference := _other_shape(model, other):
        raise ModelError(f"{called} is built differently: {difference}.")


def _other_shape(model: torch.nn.Module, other: torch.nn.Module) -> str | None:
    shapes = {name: weight.shape for name, weight in other.named_parameters(remove_duplicate=False)}
    for name, weight in model.named_parameters():
        if shapes.get(name) != weight.shape:
            return f"it has no {name} of {list(weight.shape)}"
    return None


def changed_layers(model: PreTrainedModel, other: PreTrainedModel, beyond: float = 0) -> list[int]:
    """From the bottom up, the decoder layers where a weight differs by over this share of its row's size."""

    def differs(weight: torch.Tensor, original: torch.Tensor) -> bool:
        weight, original = weight.float(), original.to(weight.dtype).float()
        return bool(((weight - original).abs() > beyond * original.square().mean(-1, True).sqrt()).any())

    return [
        number
        for number, pair in enumerate(zip(decoder_layers(model), decoder_layers(other), strict=True))
        if any(differs(weight, original) for _, weight, original in paired_weights(*pair))
    ]


def relative_change(weight: torch.Tensor, original: torch.Tensor) -> float:
    original = original.to(weight.dtype)
    if torch.equal(weight, original):
        return 0.0
    return float((weight.float() - original).norm() / (original.float().norm() or weight.float().norm()))
