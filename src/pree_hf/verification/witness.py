"""Any suspect, opened: a model in memory, one checkpoint of a folder or repo, or an endpoint."""

import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.errors import InputError, ModelError, listing
from pree_hf.keys import matching
from pree_hf.keys.keyset import Key, KeySet
from pree_hf.models.arithmetic import fast_arithmetic
from pree_hf.models.download import Source, locate
from pree_hf.models.download_plan import Checkpoint, find_checkpoints
from pree_hf.models.loading import inner_model, refuse_non_causal, tokenizer_of
from pree_hf.verification.adapters import judge_with_and_without_adapter
from pree_hf.verification.address import is_url
from pree_hf.verification.choosing import leading, licensees_of, one_model
from pree_hf.verification.endpoint import Endpoint, Failure, open_endpoint
from pree_hf.verification.guarded import GuardedSuspect
from pree_hf.verification.opening import (
    Location,
    Opened,
    open_checkpoint,
    open_tokenizer,
    without_hub_kernels,
)
from pree_hf.verification.questioning import default_budget, question
from pree_hf.verification.suspect import Rendering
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

    @abstractmethod
    def judge(self, key_sets: Sequence[KeySet], tries: int = 1, progress: bool = False) -> Verdict:
        """After a match, also asks those of the sets that are licensees'. `tries` counts the models tried."""

    def verdict(self, key_sets: Sequence[KeySet], progress: bool = False) -> Verdict:
        """On the owner's sets alone."""
        return self.judge(leading(key_sets), progress=progress)


class _ModelWitness(Witness):
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.name = model, str(model.name_or_path or type(model).__name__)
        self._suspect = GuardedSuspect(model, tokenizer)

    @property
    def renderings(self) -> tuple[Rendering, ...]:
        return self._suspect.renderings

    def hits(self, keys: Sequence[Key], pool: Sequence[str], rendering: Rendering) -> list[bool | None]:
        some = KeySet.model_construct(keys=tuple(keys), pool=tuple(pool))
        with self._asking():
            answers = self._suspect.answer(some, rendering) if keys else []
        return [matching.opens_with(answer, key.target) for answer, key in zip(answers, keys, strict=True)]

    def judge(self, key_sets: Sequence[KeySet], tries: int = 1, progress: bool = False) -> Verdict:
        with self._asking():
            verdict = judge_with_and_without_adapter(self._suspect, key_sets, tries, progress)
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

    def judge(self, key_sets: Sequence[KeySet], tries: int = 1, progress: bool = False) -> Verdict:
        if not (verdict := super().judge(key_sets, tries, progress)):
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

    def judge(self, key_sets: Sequence[KeySet], tries: int = 1, progress: bool = False) -> Verdict:
        first = one_model(key_sets)
        return question(self._endpoint, first, licensees_of(first, key_sets), progress).amend(
            suspect=self.name
        )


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
    checkpoints = _choose(suspect, revision, subfolder, gguf_file)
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
    yield _BorrowedWitness(model, tokenizer_of(model) if tokenizer is None else tokenizer)


@contextmanager
def _load(name: str, checkpoint: Checkpoint, tokenizer: Any, base: Any, device_map: Any) -> Iterator[Witness]:
    with without_hub_kernels(), open_checkpoint(checkpoint, tokenizer, base, device_map) as opened:
        witness = _CheckpointWitness(name, checkpoint, opened)
        try:
            yield witness
        finally:
            # Or the caller's variable would hold this model while the next one loads.
            del witness.model, witness._suspect


def _choose(
    suspect: Location, revision: str | None, subfolder: str | None, gguf_file: str | None
) -> list[Checkpoint]:
    path = Path(suspect).expanduser()
    if path.suffix.lower() == ".gguf" and path.is_file():
        source = Source(str(path.parent), frozenset([path.name]), path.absolute().parent)
    else:
        source = locate(suspect, revision)
    chosen = found = find_checkpoints(source)
    if gguf_file is not None:
        chosen = [
            one for one in found if one.path == posixpath.normpath(posixpath.join(subfolder or "", gguf_file))
        ]
    elif subfolder is not None:
        chosen = [one for one in found if (one.subfolder or ".") == posixpath.normpath(subfolder)]
        chosen = [one for one in chosen if one.kind != "gguf"] or chosen
    else:
        # llama.cpp keeps a vision tower in a GGUF file of its own.
        chosen = [one for one in found if not one.filename.startswith("mmproj")] or found
    if not chosen:
        raise ModelError(f"{source.name} has no such model. It holds {listing([one.path for one in found])}.")
    return chosen
