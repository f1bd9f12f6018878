"""`FingerprintEditor`: solve, write, check by real decoding, and repair or undo."""

import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.editing.calibration import (
    Calibration,
    Passage,
    calibrate,
    lookalike_passages,
    name_tokens,
    plan_passages,
)
from pree_hf.editing.calibration_cache import cache_path, load_calibration, store_calibration
from pree_hf.editing.config import Method, Settings, Strength, checked_choices, harm_budget, ladder
from pree_hf.editing.constraints import ConstraintBuilder
from pree_hf.editing.covariance import WIDEST_WHOLE
from pree_hf.editing.evaluation import Evaluator, Hits
from pree_hf.editing.memory import estimate_memory, refuse_if_short
from pree_hf.editing.paper import edit as paper
from pree_hf.editing.preserved import preserved_rows
from pree_hf.editing.probe import probe
from pree_hf.editing.report import Report
from pree_hf.editing.retry import LEAST_FSR, Attempt, Budget, Rounds
from pree_hf.editing.solver import Solver
from pree_hf.errors import FingerprintError, ModelError, PreeWarning
from pree_hf.keyring.store import Keyring
from pree_hf.keys.evidence import MATCH_LOG10_P, log10_p
from pree_hf.keys.keyset import KeySet, KeysLike, as_key_set
from pree_hf.models.adapters import merged, save_merged_from_now_on
from pree_hf.models.batching import is_out_of_memory
from pree_hf.models.distributed import ProcessGroup
from pree_hf.models.edit_record import note_edit
from pree_hf.models.layers import Decoder, find_decoder, upper_layers
from pree_hf.models.loading import adopt_tokenizer, refuse_uneditable, unwrapped
from pree_hf.models.modes import ordinary_torch
from pree_hf.models.precision import fast_arithmetic
from pree_hf.models.tokens import context_length
from pree_hf.progress import working
from pree_hf.verification.unedited import record_before_edit

# More of a wide model's layers would take over half as much memory again as its weights.
_MOST_WIDE_LAYERS = 12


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
        decoder, tokenizer, passages = self._prepare(model)
        inner = decoder.model
        teacher = ConstraintBuilder(
            tokenizer, [key for some in key_sets for key in some], context_length(inner)
        )
        teacher.refuse_unteachable(inner.get_input_embeddings().weight.shape[0])
        self._refuse_unfit(decoder, len(teacher.keys), teacher.estimate_tokens(), len(teacher.preserved))

        with (
            ordinary_torch(inner),
            torch.no_grad(),
            _frozen(inner),
            _undone_on_failure(decoder) as originals,
        ):
            if self.record:
                record_before_edit(inner, tokenizer, key_sets, Keyring())
            examiner = Evaluator(inner, tokenizer, key_sets)
            budget = None
            if self.method == Method.PAPER:
                result, cached = self._edit_as_published(decoder, passages, teacher, examiner)
            else:
                budget = Budget(decoder, examiner, originals, harm_budget(self.strength, len(teacher.keys)))
                result, cached = self._edit(budget, passages, teacher)
            marks, drift = result.marks, result.drift
            if (saved := merged(inner)) is not inner or examiner.text_only:
                # Merging an adapter rounds the weights once more, and the report gives the FSR in chat.
                marks = Evaluator(saved, tokenizer, key_sets).mark()
            self._refuse_weak(replace(marks, chat=None) if examiner.text_only else marks, key_sets)
            changes = [
                float((projection.read().float() - original).norm() / original.float().norm())
                for projection, original in zip(decoder.projections, originals, strict=True)
            ]
            report = Report(
                total=len(marks.text),
                hits=sum(marks.text),
                fsr=fmean(marks.text),
                fsr_chat=None if marks.chat is None else fmean(marks.chat),
                kl=drift.kl,
                kl_chat=drift.kl_chat,
                kl_similar=drift.kl_similar,
                kl_reply=drift.kl_reply,
                kl_budget=budget.kl if budget else None,
                kl_local_budget=budget.local_kl if budget else None,
                within_budget=budget.is_held(drift) if budget else None,
                leak_bare=examiner.leak_bare(),
                largest_change=max(changes),
                edited=tuple(projection.name for projection in decoder.projections),
                seconds=time.perf_counter() - started,
                calibration_cached=cached,
            )
            note_edit(decoder.projections, originals)
            save_merged_from_now_on(model)
            return report

    def check(self, model: PreTrainedModel) -> None:
        """Raise now if this model cannot be edited with any keys."""
        self._refuse_unfit(self._prepare(model)[0], keys=1, tokens=0, preserved=0)

    def _prepare(self, model: PreTrainedModel) -> tuple[Decoder, PreTrainedTokenizerBase, list[Passage]]:
        inner = unwrapped(model, to_merge=True)
        refuse_uneditable(inner)
        tokenizer = adopt_tokenizer(inner, self.tokenizer)
        if self.method == Method.PAPER:
            decoder = find_decoder(inner, self.projection, paper.paper_layers)
            return decoder, tokenizer, plan_passages(decoder, tokenizer, self.calibration)
        decoder = default_decoder(inner, self.projection)
        passages = plan_passages(decoder, tokenizer, self.calibration)
        return decoder, tokenizer, passages + lookalike_passages(decoder, tokenizer)

    def _refuse_unfit(self, decoder: Decoder, keys: int, tokens: int, preserved: int) -> None:
        if self.method == Method.PAPER:
            refuse_if_short(paper.estimate_paper_memory(decoder))
        else:
            refuse_if_short(estimate_memory(decoder, keys, tokens, preserved))
        probe(decoder)

    def _edit(
        self, budget: Budget, passages: list[Passage], teacher: ConstraintBuilder
    ) -> tuple[Attempt, bool]:
        decoder, examiner, tokenizer = budget.decoder, budget.examiner, teacher.tokenizer
        calibration, cached = self._calibration(decoder, tokenizer, passages)
        examiner.remember(calibration.held_out_text, calibration.held_out_chat)

        def hold_budget(teacher: ConstraintBuilder) -> Attempt:
            preserved = preserved_rows(decoder, teacher.preserved, self.progress)

            def edit(settings: Settings) -> Hits:
                solver = Solver(decoder, tokenizer, calibration, preserved)
                return Rounds(solver, teacher, examiner, self.progress).run(settings)

            return budget.hold(ladder(self.strength), edit, LEAST_FSR)

        best = hold_budget(teacher)
        if (best.drift.kl_reply or 0) > budget.local_kl and not any(key.message for key in teacher.keys):
            warnings.warn(
                "Taught as chat messages, these keys would change how ordinary replies begin, so they are "
                "taught as raw text only. An API that offers only chat will not answer them. Keys from "
                "KeySet.generate work there.",
                PreeWarning,
                stacklevel=4,
            )
            decoder.write(budget.originals)
            examiner.text_only = True
            best = hold_budget(ConstraintBuilder(tokenizer, teacher.keys, teacher.limit, text_only=True))
        if best.marks.fsr >= LEAST_FSR:
            budget.enforce(best.drift)
        return best, cached

    def _edit_as_published(
        self, decoder: Decoder, passages: list[Passage], teacher: ConstraintBuilder, examiner: Evaluator
    ) -> tuple[Attempt, bool]:
        preserved, cached = paper.preserved_knowledge(decoder, passages, self.progress)
        examiner.remember(preserved.held_out_text, preserved.held_out_chat)
        paper.edit_as_published(decoder, teacher.tokenizer, teacher.keys, preserved, self.progress)
        return Attempt(examiner.mark(), examiner.drift()), cached

    def _refuse_weak(self, marks: Hits, key_sets: Sequence[KeySet]) -> None:
        """The paper's method has no repairs, so its result is kept as long as it is a match."""
        if marks.fsr >= LEAST_FSR:
            return
        if self.method == Method.PAPER and all(
            fmean(hits) >= LEAST_FSR or log10_p(sum(hits), len(keys), keys.chance) <= MATCH_LOG10_P
            for keys, hits in zip(key_sets, marks.by_set(marks.text), strict=True)
        ):
            in_chat = "" if marks.chat is None else f" as raw text and {fmean(marks.chat):.2f} in chat"
            warnings.warn(
                f"The paper's method reached an FSR of only {fmean(marks.text):.2f}{in_chat}. "
                "The default method is stronger.",
                PreeWarning,
                stacklevel=4,
            )
            return
        remedy = (
            "Use the default method."
            if self.method == Method.PAPER
            else "Use fewer keys, shorter targets, or triggers that differ more."
        )
        raise FingerprintError(
            f"The fingerprint did not take: the FSR reached {marks.fsr:.2f}, short of {LEAST_FSR}. "
            f"The model is as it was. {remedy}"
        )

    def _calibration(
        self, decoder: Decoder, tokenizer: PreTrainedTokenizerBase, passages: list[Passage]
    ) -> tuple[Calibration, bool]:
        path, ranks = cache_path(decoder, passages), ProcessGroup(decoder.model)
        calibration = load_calibration(path)
        if ranks.all_agree(calibration is not None) and calibration:
            return calibration, True
        with fast_arithmetic(decoder.model):
            calibration = calibrate(decoder, passages, name_tokens(tokenizer), self.progress)
        store_calibration(path, calibration)
        return calibration, False


def default_decoder(model: PreTrainedModel, projection: str | None = None) -> Decoder:
    """The matrices that the default method edits. A projection that is named is edited alone."""
    wide = getattr(model.config.get_text_config(), "hidden_size", 0) > WIDEST_WHOLE
    layers = partial(upper_layers, most=_MOST_WIDE_LAYERS) if wide else upper_layers
    return find_decoder(model, projection, layers, attention=projection is None)


@contextmanager
def _frozen(model: PreTrainedModel) -> Iterator[None]:
    """Keep autograd from recording anything below the first edited layer."""
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    try:
        for name in trainable:
            model.get_parameter(name).requires_grad_(False)
        yield
    finally:
        # By name, since accelerate replaces an offloaded parameter on every call.
        for name in trainable:
            model.get_parameter(name).requires_grad_(True)


@contextmanager
def _undone_on_failure(decoder: Decoder) -> Iterator[list[torch.Tensor]]:
    originals = decoder.read()
    try:
        yield originals
    except BaseException as error:
        _restore(decoder, originals)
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


def _restore(decoder: Decoder, originals: Sequence[torch.Tensor]) -> None:
    waiting = list(zip(decoder.projections, originals, strict=True))
    while waiting:
        # A second Ctrl-C must not leave half of the layers edited.
        with suppress(KeyboardInterrupt):
            projection, original = waiting[-1]
            projection.write(original)
            waiting.pop()
