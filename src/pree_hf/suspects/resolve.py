"""Any suspect, opened: a model in memory, one checkpoint of a folder or repo, or an endpoint."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.errors import InputError, ModelError
from pree_hf.keyring.store import seen_even_if_unwritable
from pree_hf.keys import matching
from pree_hf.keys.keyset import Key, KeySet
from pree_hf.models.checkpoints import Checkpoint
from pree_hf.models.loading import inner_model, refuse_non_causal, tokenizer_of
from pree_hf.models.mistral import with_template
from pree_hf.models.precision import fast_arithmetic
from pree_hf.suspects.base import Rendering
from pree_hf.suspects.endpoint.address import is_url
from pree_hf.suspects.endpoint.client import Endpoint, Failure, open_endpoint
from pree_hf.suspects.local.checkpoints import choose_checkpoints
from pree_hf.suspects.local.loading import (
    Location,
    Opened,
    open_checkpoint,
    open_tokenizer,
    without_hub_kernels,
)
from pree_hf.suspects.local.untrusted import UntrustedSuspect
from pree_hf.verification.adapters import judge_with_and_without_adapter
from pree_hf.verification.candidates import leading, licensees_of
from pree_hf.verification.judging import most_telling
from pree_hf.verification.recording import NOT_KNOWN_UNNATURAL, is_known_unnatural
from pree_hf.verification.sequential import default_budget, question
from pree_hf.verification.verdict import Verdict

# Below this many weights outside the embeddings, a sound model may know no English.
_FLUENT_FROM = 30_000_000


class Witness(ABC):
    name: str
    # An endpoint has the first two, and the model of a folder or repo the rest.
    host: str | None = None
    served: str | None = None
    commit: str | None = None
    checkpoint: str | None = None
    model: PreTrainedModel | None = None

    @property
    @abstractmethod
    def renderings(self) -> tuple[Rendering, ...]: ...

    @abstractmethod
    def hits(self, keys: Sequence[Key], pool: Sequence[str], rendering: Rendering) -> list[bool | None]:
        """None where the query failed. The keyring is not touched, so the caller records what a host sees."""

    def why_not_raw(self, taught_to_restate: bool) -> str | None:
        """Why a true copy may miss every key in all the `renderings`, if so."""
        return None

    @abstractmethod
    def _judge(self, key_sets: Sequence[KeySet], tries: int, progress: bool) -> Verdict: ...

    def judge(self, key_sets: Sequence[KeySet], tries: int = 1, progress: bool = False) -> Verdict:
        """After a match, also asks those of the sets that are licensees'. `tries` counts the models tried."""
        verdict = self._judge(key_sets, tries, progress)
        doubtful = [keys for keys in key_sets if verdict and not is_known_unnatural(keys)]
        if verdict.key_set not in (keys.id for keys in doubtful):
            return verdict
        # Natural answers must not hide a true match with other keys. An endpoint was asked those already.
        dropped = {keys.commitment for keys in doubtful}
        others = [keys for keys in key_sets if dropped.isdisjoint([keys.commitment, keys.owner_set])]
        if others and not self.host and (second := self._judge(others, tries, progress)):
            return second
        unnamed = {"licensees": (), "licensees_tried": 0}
        return verdict.amend(log10_p=0.0, conclusive=False, notes=(NOT_KNOWN_UNNATURAL,), **unnamed)

    def verdict(self, key_sets: Sequence[KeySet], progress: bool = False) -> Verdict:
        """On the owner's sets alone."""
        return self.judge(leading(key_sets), progress=progress)


class _ModelWitness(Witness):
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | ModelError) -> None:
        self.model, self.name = model, str(model.name_or_path or type(model).__name__)
        self._suspect = UntrustedSuspect(model, tokenizer)

    @property
    def renderings(self) -> tuple[Rendering, ...]:
        return self._suspect.public_renderings

    def hits(self, keys: Sequence[Key], pool: Sequence[str], rendering: Rendering) -> list[bool | None]:
        some = KeySet.model_construct(keys=tuple(keys), pool=tuple(pool))
        with self._asking():
            answers = self._suspect.answer(some, rendering) if keys else []
        hits = [matching.opens_with(answer, key.target) for answer, key in zip(answers, keys, strict=True)]
        if rendering == self.renderings[-1] and 2 * sum(hits) < len(hits):
            self._suspect.require_reached(some)
        return [*hits]

    def verdict(self, key_sets: Sequence[KeySet], progress: bool = False) -> Verdict:
        """It names the best of the `renderings` that others can repeat."""
        verdict = super().verdict(key_sets, progress)
        if not verdict or verdict.rendering in self.renderings:
            return verdict
        keys = next(keys for keys in key_sets if keys.id == verdict.key_set)
        hits = dict.fromkeys(self.renderings, -1)
        for rendering in hits:
            with suppress(ModelError):
                hits[rendering] = self.hits(keys.keys, keys.possible_targets, rendering).count(True)
        return verdict.amend(rendering=max(hits, key=hits.__getitem__))

    def _judge(self, key_sets: Sequence[KeySet], tries: int, progress: bool) -> Verdict:
        with self._asking():
            verdict = judge_with_and_without_adapter(self._suspect, key_sets, tries, progress)
        for keys in () if verdict else leading(key_sets):
            self._suspect.require_reached(keys)
        return verdict.amend(suspect=self.name, commit=self.commit, checkpoint=self.checkpoint)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        with fast_arithmetic(self._suspect.model, exact=True):
            yield


class _BorrowedWitness(_ModelWitness):
    """The caller's own model, which is left as it was."""

    @contextmanager
    def _asking(self) -> Iterator[None]:
        # On some CPUs bitsandbytes repacks 4-bit weights in eval mode, which corrupts later gradients.
        modules = self._suspect.model.modules()
        layers: list[Any] = [
            layer for layer in modules if getattr(layer, "support_avx512bf16_for_cpu", False)
        ]
        try:
            for layer in layers:
                layer.support_avx512bf16_for_cpu = False
            with super()._asking():
                yield
        finally:
            for layer in layers:
                layer.support_avx512bf16_for_cpu = True


class _CheckpointWitness(_ModelWitness):
    def __init__(self, name: str, checkpoint: Checkpoint, opened: Opened) -> None:
        super().__init__(inner_model(opened.model), opened.tokenizer)
        self.name, self.commit, self.checkpoint = name, checkpoint.source.commit, checkpoint.path
        self._base, self._declares_code = opened.base, opened.declares_code

    def _judge(self, key_sets: Sequence[KeySet], tries: int, progress: bool) -> Verdict:
        if not (verdict := super()._judge(key_sets, tries, progress)):
            self._refuse_gibberish()
        if not (base := self._base):
            return verdict
        notes = [] if base.commit else [f"Its base was read from the folder {base.name} on this computer."]
        return verdict.amend(*notes, base=base.name, base_commit=base.commit)

    def _refuse_gibberish(self) -> None:
        large = self._suspect.model.num_parameters(exclude_embeddings=True) >= _FLUENT_FROM
        with self._asking():
            if not (large or self._declares_code) or self._suspect.is_fluent():
                return
        cause = "needs its remote code, which is never run" if self._declares_code else "is damaged"
        raise ModelError(
            f"It writes gibberish, so it {cause}, or its tokenizer does not fit. "
            "Give the original with --tokenizer."
        )


class _EndpointWitness(Witness):
    def __init__(self, endpoint: Endpoint) -> None:
        self.name, self.host, self.served = endpoint.address.base_url, endpoint.address.host, endpoint.model
        self._endpoint = endpoint

    @property
    def renderings(self) -> tuple[Rendering, ...]:
        return self._endpoint.ways(taught_to_restate=False)

    def hits(self, keys: Sequence[Key], pool: Sequence[str], rendering: Rendering) -> list[bool | None]:
        answers = [self._endpoint.answer(key, pool, rendering) for key in keys]
        return [
            None if isinstance(answer, Failure) else matching.opens_with(answer, key.target)
            for answer, key in zip(answers, keys, strict=True)
        ]

    def why_not_raw(self, taught_to_restate: bool) -> str | None:
        return self._endpoint.why_not_raw(taught_to_restate)

    def _judge(self, key_sets: Sequence[KeySet], tries: int, progress: bool) -> Verdict:
        first, verdicts = leading(key_sets), []
        with seen_even_if_unwritable() as unrecorded:
            for keys in first:
                licensed = licensees_of(keys, key_sets)
                verdicts.append(question(self._endpoint, keys, licensed, progress, tries * len(first)))
                # A set whose hits are no evidence must not keep the next from being asked.
                if verdicts[-1] and is_known_unnatural(keys):
                    verdicts = verdicts[-1:]
                    break
        verdict = most_telling(verdicts).amend(queries=verdicts[-1].queries, failed=verdicts[-1].failed)
        if unrecorded:
            numbers = (", ".join(str(index + 1) for index in sorted(seen)) for seen in unrecorded.values())
            listed = "; ".join(f"{name}: {some}" for name, some in zip(unrecorded, numbers, strict=True))
            verdict = verdict.amend(
                f"The keyring cannot be written, so it does not record that {self.host} has seen these "
                f"keys of {listed}."
            )
        return verdict.amend(suspect=self.name)


class Witnesses(list[AbstractContextManager[Witness]]):
    """Each is loaded on entering it. For a folder or repo, `checkpoints` says what each one is."""

    checkpoints: Sequence[Checkpoint] = ()


def witnesses(
    suspect: PreTrainedModel | Location,
    *,
    tokenizer: PreTrainedTokenizerBase | Location | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    gguf_file: str | None = None,
    base: Location | None = None,
    device_map: Any = None,
    model: str | None = None,
    budget: int | None = None,
    timeout: float | None = None,
) -> Witnesses:
    """One for each model that the suspect holds."""
    for_files = (revision, subfolder, gguf_file, base, None if device_map == "auto" else device_map)
    if is_url(suspect):
        if any(option is not None for option in (tokenizer, *for_files)):
            raise InputError(
                "An endpoint takes no tokenizer, revision, subfolder, GGUF file, base or device map."
            )
        return Witnesses([_open_url(str(suspect), model, budget, timeout)])
    if any(option is not None for option in (model, budget, timeout)):
        raise InputError(
            "--model, --budget and --timeout are for a URL, which starts with http:// or https://."
        )
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = open_tokenizer(tokenizer)
    if not isinstance(suspect, str | os.PathLike):
        if any(option is not None for option in for_files):
            raise InputError("A model in memory takes no revision, subfolder, gguf_file, base or device_map.")
        return Witnesses([_borrow(suspect, tokenizer)])
    checkpoints = choose_checkpoints(suspect, revision, subfolder, gguf_file)
    found = Witnesses(_load(os.fspath(suspect), one, tokenizer, base, device_map) for one in checkpoints)
    found.checkpoints = checkpoints
    return found


@contextmanager
def _open_url(url: str, model: str | None, budget: int | None, timeout: float | None) -> Iterator[Witness]:
    with open_endpoint(url, model, default_budget(0) if budget is None else budget, timeout) as endpoint:
        yield _EndpointWitness(endpoint)


@contextmanager
def _borrow(model: Any, tokenizer: Any) -> Iterator[Witness]:
    model = inner_model(model)
    refuse_non_causal(model)
    yield _BorrowedWitness(model, tokenizer_of(model) if tokenizer is None else with_template(tokenizer))


@contextmanager
def _load(name: str, checkpoint: Checkpoint, tokenizer: Any, base: Any, device_map: Any) -> Iterator[Witness]:
    with without_hub_kernels(), open_checkpoint(checkpoint, tokenizer, base, device_map) as opened:
        witness = _CheckpointWitness(name, checkpoint, opened)
        try:
            yield witness
        finally:
            # Or the caller's variable would hold this model while the next one loads.
            del witness.model, witness._suspect
