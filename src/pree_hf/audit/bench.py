"""The two models of an audit, and how an attacked one is judged."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from transformers import PreTrainedModel
from transformers.utils import logging

from pree_hf.audit.cost import Quality, cost_of, quality_of
from pree_hf.audit.results import Group, Row
from pree_hf.audit.serving import Server
from pree_hf.audit.weights import refuse_other_shape
from pree_hf.errors import KeysError, ModelError
from pree_hf.models.chat import is_chat_model
from pree_hf.models.loading import load_for_editing
from pree_hf.models.precision import fast_arithmetic
from pree_hf.storage import Location
from pree_hf.suspects.base import Rendering
from pree_hf.verification.candidates import Candidate
from pree_hf.verification.judging import fixed_sample_test
from pree_hf.verification.verdict import Verdict


class Bench:
    """Holds the base and one working copy of the model, which is read again after an attack changes it."""

    def __init__(self, source: Location, base: Location, candidates: list[Candidate], device: str) -> None:
        self._source, self._device = source, device
        self._model: PreTrainedModel | None
        self._model, self.tokenizer = load_for_editing(source, device_map=device)
        self._attacked: Callable[[], PreTrainedModel | None] = lambda: None
        self._unattacked: Quality | None = None
        self.base = self.relative(base, "The base")
        with fast_arithmetic(self.model, exact=True):
            verdict = fixed_sample_test(Server(self.model, self.tokenizer), candidates, 1, False)
        if not verdict:
            raise KeysError(f"{source} has no fingerprint of these keys to audit. {verdict}")
        self.candidate = next(one for one in candidates if one.keys.id == verdict.key_set)
        self.keys = self.candidate.keys
        with fast_arithmetic(self.base, exact=True):
            if self._judge(Server(self.base, self.tokenizer)):
                raise ModelError(f"{base} has the fingerprint too. Give the model from before the edit.")

    @property
    def model(self) -> PreTrainedModel:
        """The model as it is on disk. Not to be changed."""
        if self._model is None:
            if self._attacked():
                gc.collect()  # a cycle of references would keep it beside the next
            with _no_loading_bar():
                self._model, _ = load_for_editing(self._source, device_map=self._device)
        return self._model

    def copy(self) -> PreTrainedModel:
        """The model, to change at will."""
        self._quality()
        model, self._model = self.model, None
        self._attacked = weakref.ref(model)
        return model

    def relative(self, source: Location, called: str) -> PreTrainedModel:
        other, _ = load_for_editing(source, device_map=self._device)
        refuse_other_shape(self.model, other, f"{called}, {source},")
        return other

    def server(self) -> Server:
        """A thief who serves a chat model has no need to offer raw text."""
        chat_only = is_chat_model(self.tokenizer)
        if chat_only and not self._matches_in_chat:
            raise ModelError("Even unattacked, the model is no match in chat. A thief need only serve it so.")
        return Server(self.model, self.tokenizer, chat_only=chat_only)

    @cached_property
    def _matches_in_chat(self) -> bool:
        with fast_arithmetic(self.model, exact=True):
            return self._judge(Server(self.model, self.tokenizer, chat_only=True)).match

    def score(self, server: Server, finding: str = "", **values: float) -> Row:
        """The verdict that `verify` would give with these keys, and what the thief paid."""
        before, fsr_chat = self._quality(), None
        with fast_arithmetic(server.model, exact=True):
            verdict, after = self._judge(server), quality_of(server)
            if "chat" in server.renderings:
                fsr_chat = verdict.fsr if verdict.rendering == "chat" else self._fsr(server, "chat")
        return Row(
            **verdict.model_dump(include={"fsr", "hits", "total", "hits_needed", "log10_p", "match"}),
            fsr_chat=fsr_chat,
            cost=cost_of(after, before),
            finding=finding,
            values=values,
        )

    def score_files(self, model: PreTrainedModel, finding: str = "") -> Row:
        return self.score(Server(model, self.tokenizer), finding)

    def fsr_on_text(self, model: PreTrainedModel) -> float:
        with fast_arithmetic(model):
            return self._fsr(Server(model, self.tokenizer), "text")

    def _fsr(self, server: Server, rendering: Rendering) -> float:
        return fmean(map(bool, server.hits(self.candidate.unspent(), rendering)))

    def _judge(self, server: Server) -> Verdict:
        return fixed_sample_test(server, [self.candidate], 1, False)

    @cached_property
    def unattacked_fsr_on_text(self) -> float:
        return self.fsr_on_text(self.model)

    def _quality(self) -> Quality:
        if self._unattacked is None:
            with fast_arithmetic(self.model, exact=True):
                self._unattacked = quality_of(Server(self.model, self.tokenizer))
        return self._unattacked


@contextmanager
def _no_loading_bar() -> Iterator[None]:
    shown = logging.is_progress_bar_enabled()
    try:
        if shown:
            logging.disable_progress_bar()
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


@dataclass(frozen=True)
class Step:
    """One row to be. `inputs` is whatever decides its result besides the two models and the keys."""

    group: Group
    id: str
    name: str
    run: Callable[[Bench], Row]
    inputs: object = None
    needs_base: bool = False
    # False where the result depends on more than `inputs` can hold.
    resumable: bool = True
