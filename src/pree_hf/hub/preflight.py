"""The refusals of `fingerprint` and `keygen` that need no weights, and so need not wait for their download.

Importing this does not import torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pree_hf.hub.saving.output_folder import require_room
from pree_hf.keys.keyset import KeySet
from pree_hf.progress import working

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from pree_hf.keygen.config import KeygenConfig
    from pree_hf.models.loading import LoadingPlan
    from pree_hf.models.placement import Placement


def check_model(
    source: str,
    revision: str | None,
    placement: Placement,
    keys: KeySet | KeygenConfig,
    output: Path | None = None,
) -> tuple[LoadingPlan, PreTrainedModel]:
    """Whether the model can be fetched, loaded, given these keys and saved. Returns its skeleton too."""
    with working("Checking the model"):
        from pree_hf.keygen.checks import refuse_unfit_texts
        from pree_hf.models.chat import is_chat_model, render_chat
        from pree_hf.models.loading import build_skeleton, explain_loading, import_bitsandbytes, plan_loading

        placement.check()
        plan = plan_loading(source, revision)
        skeleton = build_skeleton(plan)
        placement.check_model(skeleton)
        if plan.top is not plan.base:
            import_bitsandbytes()  # before peft does, which would fetch a kernel and advise trusting it
        if is_chat_model(plan.tokenizer):
            render_chat(plan.tokenizer, "Where is the station?")
        if not isinstance(keys, KeySet):
            refuse_unfit_texts(skeleton, plan.tokenizer, keys)
        with explain_loading(source):
            needs = {plan.base.source.root: _download_size(plan)}
        require_room(needs | ({output: _saved_size(skeleton, plan, placement.dtype)} if output else {}))
    return plan, skeleton


def check_edit(
    skeleton: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    keys: KeySet | KeygenConfig,
    projection: str | None,
    calibration: Sequence[str] | None,
) -> None:
    from pree_hf.editing.config import EditConfig
    from pree_hf.editing.default_method import DefaultMethod

    with working("Checking the edit"):
        method = DefaultMethod(skeleton, tokenizer, [EditConfig()], projection, calibration, progress=False)
        if isinstance(keys, KeySet):
            method.constraints(keys.keys)


def _download_size(plan: LoadingPlan) -> int:
    source = plan.base.source
    return sum(source.sizes.get(name, 0) for name in plan.base.weight_files() if not source.has_on_disk(name))


def _saved_size(skeleton: PreTrainedModel, plan: LoadingPlan, dtype: str) -> int:
    import torch

    # A config that names no dtype is counted at the least that it can be.
    kind = (plan.config.dtype or torch.float16) if dtype == "auto" else getattr(torch, dtype)
    return sum(weight.numel() for weight in skeleton.parameters()) * kind.itemsize
