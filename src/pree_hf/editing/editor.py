"""`FingerprintEditor`: check the inputs, record the keys, run a method, and report or undo."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from statistics import fmean

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.editing.config import Method, Strength, checked_choices, presets
from pree_hf.editing.default_method import DefaultMethod
from pree_hf.editing.evaluation import Evaluator, Report
from pree_hf.editing.method import EditMethod
from pree_hf.editing.paper.method import PaperMethod
from pree_hf.editing.preflight import refuse_unfit
from pree_hf.errors import FingerprintError, ModelError
from pree_hf.keyring.store import Keyring
from pree_hf.keys.keyset import KeysLike, as_key_set
from pree_hf.models.adapters import merged, save_merged_from_now_on
from pree_hf.models.digest import note_edit
from pree_hf.models.forward import is_out_of_memory
from pree_hf.models.layers import Decoder
from pree_hf.models.loading import adopt_tokenizer, refuse_uneditable, unwrapped
from pree_hf.models.precision import ordinary_torch
from pree_hf.progress import working
from pree_hf.verification.unedited import record_before_edit

_METHODS: dict[Method, type[EditMethod]] = {Method.DEFAULT: DefaultMethod, Method.PAPER: PaperMethod}


class FingerprintEditor:
    """Edits key sets into models.

    Args:
        tokenizer: by default, the one in the folder or repo that the model was loaded from.
        method: "paper" runs PREE as published, for comparison.
        strength: "quiet", "balanced" or "strong": how much harm to accept for keys that survive more.
        projection: one linear layer to edit, such as "model.layers.*.mlp.down_proj". They are found if None.
        calibration: ordinary texts that the model must go on predicting. By default it writes its own.
        progress: whether to draw progress bars on standard error.
        record: whether the keys go into the keyring before the weights change. Only experiments turn it off.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        method: Method | str = Method.DEFAULT,
        strength: Strength | str = Strength.BALANCED,
        projection: str | None = None,
        calibration: Sequence[str] | None = None,
        progress: bool = True,
        record: bool = True,
    ) -> None:
        self.tokenizer, self.projection = tokenizer, projection
        self.progress, self.record = progress, record
        self.calibration = [calibration] if isinstance(calibration, str) else calibration
        self.method, self.strength = checked_choices(method, strength)

    def fingerprint(
        self, model: PreTrainedModel, keys: KeysLike, licensee_keys: KeysLike | None = None
    ) -> Report:
        """Edit the weights in place. On any failure, Ctrl-C included, they are as they were."""
        with working("Measuring the model", self.progress):
            return self._fingerprint(model, keys, licensee_keys)

    def _fingerprint(self, model: PreTrainedModel, keys: KeysLike, licensee_keys: KeysLike | None) -> Report:
        started = time.perf_counter()
        key_sets = [as_key_set(keys), *([] if licensee_keys is None else [as_key_set(licensee_keys)])]
        method = self._set_up(model)
        inner, decoder, tokenizer = method.model, method.decoder, method.tokenizer
        builder = method.constraints([key for some in key_sets for key in some])
        refuse_unfit(decoder, method.memory(builder))

        with ordinary_torch(inner), torch.no_grad(), _frozen(inner), _rollback(decoder) as originals:
            if self.record:
                record_before_edit(inner, tokenizer, key_sets, Keyring())
            evaluator = Evaluator(inner, tokenizer, key_sets)
            outcome = method.edit(builder, evaluator, originals)
            hits, kl, budget = outcome.hits, outcome.kl, outcome.budget
            raw_only = builder.in_chat and hits.chat is None
            if (saved := merged(inner)) is not inner or raw_only:
                # Merging an adapter rounds the weights once more, and the report gives the FSR in chat.
                hits = Evaluator(saved, tokenizer, key_sets).hits()
            method.refuse_weak(replace(hits, chat=None) if raw_only else hits, key_sets)
            changes = [
                float((projection.read().float() - original).norm() / original.float().norm())
                for projection, original in zip(decoder.projections, originals, strict=True)
            ]
            report = Report(
                total=len(hits.text),
                hits=sum(hits.text),
                fsr=fmean(hits.text),
                fsr_chat=None if hits.chat is None else fmean(hits.chat),
                kl=kl.text,
                kl_chat=kl.chat,
                kl_similar=kl.similar,
                kl_reply=kl.reply,
                kl_budget=budget.kl if budget else None,
                kl_local_budget=budget.local_kl if budget else None,
                within_budget=budget.is_held(kl) if budget else None,
                leak_bare=evaluator.leak_bare(),
                largest_change=max(changes),
                edited=tuple(projection.name for projection in decoder.projections),
                seconds=time.perf_counter() - started,
                calibration_cached=outcome.calibration_cached,
            )
            note_edit(decoder.projections, originals)
            save_merged_from_now_on(model)
            return report

    def check(self, model: PreTrainedModel) -> None:
        """Raise now if this model cannot be edited with any keys."""
        method = self._set_up(model)
        refuse_unfit(method.decoder, method.memory(None))

    def _set_up(self, model: PreTrainedModel) -> EditMethod:
        inner = unwrapped(model, to_merge=True)
        refuse_uneditable(inner)
        tokenizer = adopt_tokenizer(inner, self.tokenizer)
        method, configs = _METHODS[self.method], presets(self.strength)
        return method(inner, tokenizer, configs, self.projection, self.calibration, self.progress)


@contextmanager
def _frozen(model: PreTrainedModel) -> Iterator[None]:
    """Keep autograd from recording anything below the first edited layer."""
    with ExitStack() as undo:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                # By name, since accelerate replaces an offloaded parameter on every call.
                undo.callback(lambda name: model.get_parameter(name).requires_grad_(True), name)
                parameter.requires_grad_(False)
        yield


@contextmanager
def _rollback(decoder: Decoder) -> Iterator[list[torch.Tensor]]:
    originals = decoder.read()
    try:
        yield originals
    except BaseException as error:
        waiting = list(zip(decoder.projections, originals, strict=True))
        while waiting:
            # A second Ctrl-C must not leave half of the layers edited.
            with suppress(KeyboardInterrupt):
                projection, original = waiting[-1]
                projection.write(original)
                waiting.pop()
        if is_out_of_memory(error):
            raise ModelError(
                "Memory ran out, even one text at a time. The model is as it was. Use fewer keys, or leave "
                "room with max_memory (--max-memory)."
            ) from None
        if isinstance(error, FloatingPointError):
            raise FingerprintError(
                "The model's output is not a number. It is as it was. Load it in bfloat16 or float32."
            ) from None
        raise
