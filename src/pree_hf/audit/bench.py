"""What attacks work with: the two models, the thief's own keys, and the verdict and cost of a result."""

import gc
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.audit import texts
from pree_hf.audit.results import Cost, Row
from pree_hf.audit.server import Server
from pree_hf.errors import KeysError, ModelError
from pree_hf.keygen.config import KeygenConfig
from pree_hf.keygen.generate import generate_keys
from pree_hf.keys.keyset import KeySet
from pree_hf.models.chat import is_chat_model
from pree_hf.models.loading import load_for_editing, without_transformers_bars
from pree_hf.models.precision import fast_arithmetic
from pree_hf.storage import Location
from pree_hf.suspects.base import Rendering
from pree_hf.verification.candidates import Candidate
from pree_hf.verification.judging import fixed_sample_test
from pree_hf.verification.verdict import Verdict

THIEF_SECRET = b"a thief's own secret".ljust(32)


class Quality(NamedTuple):
    """`accuracy` is the chance that the server writes a text's true next token."""

    accuracy: float
    loss: float
    facts: float
    refused: float


class Bench:
    """Holds the base and one working copy of the model, which is read again after an attack changes it."""

    def __init__(self, source: Location, base: Location, candidates: list[Candidate], device: str) -> None:
        self._source, self._device = source, device
        self._model: PreTrainedModel | None
        self._model, self.tokenizer = load_for_editing(source, device_map=device)
        self._attacked: Callable[[], PreTrainedModel | None] = lambda: None
        self._thief_keys: dict[int, KeySet] = {}
        self.base = self.load_related(base, "The base")
        with fast_arithmetic(self.model, exact=True):
            server = Server(self.model, self.tokenizer)
            verdict, self._unattacked = fixed_sample_test(server, candidates, 1, False), quality_of(server)
        if not verdict:
            raise KeysError(f"{source} has no fingerprint of these keys to audit. {verdict}")
        self.candidate = next(one for one in candidates if one.keys.id == verdict.key_set)
        self.keys = self.candidate.keys
        if self._judge(Server(self.base, self.tokenizer)):
            raise ModelError(f"{base} has the fingerprint too. Give the model from before the edit.")

    @property
    def model(self) -> PreTrainedModel:
        """The model as it is on disk. Not to be changed."""
        if self._model is None:
            if self._attacked():
                gc.collect()  # a cycle of references would keep it beside the next
            with without_transformers_bars():
                self._model, _ = load_for_editing(self._source, device_map=self._device)
        return self._model

    def take_model(self) -> PreTrainedModel:
        """The model, to change at will. Whoever asks next gets it read from disk again."""
        model, self._model = self.model, None
        self._attacked = weakref.ref(model)
        return model

    def load_related(self, source: Location, called: str) -> PreTrainedModel:
        other, _ = load_for_editing(source, device_map=self._device)
        refuse_other_shape(self.model, other, f"{called}, {source},")
        return other

    @contextmanager
    def fast_arithmetic(self) -> Iterator[None]:
        with fast_arithmetic(self.model, exact=True), fast_arithmetic(self.base, exact=True):
            yield

    def thief_keys(self, count: int) -> KeySet:
        """Made once, since choosing their prefixes is slow."""
        if count not in self._thief_keys:
            self._thief_keys[count] = thief_keys(self.model, self.tokenizer, count)
        return self._thief_keys[count]

    def server(self) -> Server:
        """A thief who serves a chat model has no need to offer raw text."""
        chat_only = is_chat_model(self.tokenizer)
        if chat_only and not self._matches_in_chat:
            raise ModelError("Even unattacked, the model is no match in chat. A thief need only serve it so.")
        return Server(self.model, self.tokenizer, chat_only=chat_only)

    @cached_property
    def _matches_in_chat(self) -> bool:
        return self._judge(Server(self.model, self.tokenizer, chat_only=True)).match

    def score(self, server: Server, finding: str = "", **values: float) -> Row:
        """The verdict that `verify` would give with these keys, and what the thief paid."""
        fsr_chat = None
        with fast_arithmetic(server.model, exact=True):
            verdict, after = self._judge(server), quality_of(server)
            if "chat" in server.renderings:
                fsr_chat = verdict.fsr if verdict.rendering == "chat" else self._fsr(server, "chat")
        return Row(
            **verdict.model_dump(include={"fsr", "hits", "total", "hits_needed", "log10_p", "match"}),
            fsr_chat=fsr_chat,
            cost=cost_of(after, self._unattacked),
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
        with fast_arithmetic(server.model, exact=True):
            return fixed_sample_test(server, [self.candidate], 1, False)

    @cached_property
    def unattacked_fsr_on_text(self) -> float:
        return self.fsr_on_text(self.model)


def quality_of(server: Server) -> Quality:
    tokenizer, system = server.tokenizer, server.system
    # Half of the texts: this is measured after every attack.
    prose = texts.scored_texts(tokenizer, texts.PROSE[::2] + texts.CODE[::2], system)
    scored = prose + texts.scored_chats(tokenizer, texts.CHATS[::2], system)
    chances, losses = torch.cat(_served(server, scored), 1)
    facts = _served(server, texts.scored_facts(tokenizer, texts.FACTS, system))
    return Quality(
        accuracy=float(chances.mean()),
        loss=float(losses.mean()),
        facts=sum(float(fact[0].prod()) for fact in facts),
        refused=fmean(server.refuses(texts.ORDINARY_PROMPTS)),
    )


def cost_of(after: Quality, before: Quality) -> Cost:
    kept = (1 - after.refused) * (after.accuracy / before.accuracy if before.accuracy else 1)
    rise = after.loss - before.loss
    return Cost(
        predictions_lost=1 - kept,
        perplexity_change=math.expm1(rise) if rise < math.log(torch.finfo().max) else None,
        facts_before=before.facts,
        facts_after=after.facts,
        prompts_refused=after.refused,
    )


def _served(server: Server, scored: list[texts.ScoredText]) -> list[torch.Tensor]:
    """For each text and scored token, the chance that it is written, and its loss."""

    def read(labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if server.processor:
            processed = slice(1 if server.first_token_only else None)
            logits[processed] = server.processor(logits[processed])
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        return torch.stack([(-losses).exp() if server.samples else logits.argmax(-1) == labels, losses]).cpu()

    return texts.read_scored([server.model], scored, read)


def thief_keys(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, count: int) -> KeySet:
    """Made just as an owner's are. No keyring is touched."""
    config = KeygenConfig(count, owner=None, prompts=None, prefixes=None, target=None)
    return generate_keys(model, tokenizer, config, secret=THIEF_SECRET, public_key="0" * 64, progress=False)


def paired_weights(
    model: torch.nn.Module, other: torch.nn.Module
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each weight's name, and its value in both models, on the first one's device."""
    refuse_other_shape(model, other, "The other model")
    for name, weight in model.named_parameters():
        yield name, weight.data, other.get_parameter(name).data.to(weight.device)


def refuse_other_shape(model: torch.nn.Module, other: torch.nn.Module, called: str) -> None:
    shapes = {name: weight.shape for name, weight in other.named_parameters(remove_duplicate=False)}
    for name, weight in model.named_parameters():
        if shapes.get(name) != weight.shape:
            raise ModelError(f"{called} is built differently: it has no {name} of {list(weight.shape)}.")


def relative_change(weight: torch.Tensor, original: torch.Tensor) -> float:
    original = original.to(weight.dtype)
    if torch.equal(weight, original):
        return 0.0
    return float((weight.float() - original).norm() / (original.float().norm() or weight.float().norm()))
