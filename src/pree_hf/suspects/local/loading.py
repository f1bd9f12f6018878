"""Opening a model as a suspect, without running anything that its files bring or name."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from accelerate.utils import patch_environment
from transformers import (
    AutoConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from pree_hf.errors import ModelError
from pree_hf.models import loading
from pree_hf.models.chat import with_template
from pree_hf.models.checkpoints import VOCABULARIES, WEIGHTS, Checkpoint, full_weights_under
from pree_hf.models.precision import fast_arithmetic
from pree_hf.models.quantization import (
    declared_quantization,
    dequantized_dtype,
    doubt_settings,
    drop_quantization,
)
from pree_hf.storage import Location
from pree_hf.suspects.base import Suspect, SuspectOptions
from pree_hf.suspects.local import staging
from pree_hf.suspects.local.checkpoints import Variant
from pree_hf.suspects.local.sandbox import run_isolated
from pree_hf.suspects.local.staging import hub_options, locate_anywhere, scratch_folder
from pree_hf.suspects.local.untrusted import SERVE_IT, CheckpointSuspect, UntrustedSuspect
from pree_hf.tensors.dequantizing import dequantize, holds_codes
from pree_hf.tensors.libraries import optional_library

_SECONDS = 90.0


@contextmanager
def open_checkpoint(name: str, checkpoint: Checkpoint, options: SuspectOptions) -> Iterator[Suspect]:
    """The model is usable inside the block only: offloaded weights are read from a scratch folder."""
    # Or transformers would fetch compiled kernels for whichever layers a suspect declares.
    with patch_environment(USE_HUB_KERNELS="0"), scratch_folder() as scratch:
        with loading.explain_loading("It"), loading.without_transformers_bars():
            suspect = _open(checkpoint, Path(scratch), options.tokenizer, options.base, options.device_map)
        suspect.name, suspect.commit, suspect.checkpoint = name, checkpoint.source.commit, checkpoint.path
        try:
            with fast_arithmetic(suspect.model, exact=True):
                yield suspect
        finally:
            # Or the caller's variable would hold this model while the next one loads.
            del suspect.model


@contextmanager
def open_model(model: Any, tokenizer: PreTrainedTokenizerBase | None) -> Iterator[Suspect]:
    """The caller's own model, which is left as it was."""
    model = loading.unwrapped(model)
    loading.refuse_non_causal(model)
    tokenizer = loading.tokenizer_of(model) if tokenizer is None else with_template(tokenizer)
    with ExitStack() as undo:
        # On some CPUs bitsandbytes repacks 4-bit weights in eval mode, which corrupts later gradients.
        for layer in model.modules():
            if getattr(layer, "support_avx512bf16_for_cpu", False):
                undo.callback(setattr, layer, "support_avx512bf16_for_cpu", True)
                layer.support_avx512bf16_for_cpu = False
        with fast_arithmetic(model, exact=True):
            yield UntrustedSuspect(model, tokenizer)


def open_tokenizer(location: Location) -> PreTrainedTokenizerBase:
    with scratch_folder() as scratch, loading.explain_loading(location):
        return _load_tokenizer([Checkpoint(locate_anywhere(location), WEIGHTS[0])], Path(scratch))


def _open(
    top: Checkpoint, scratch: Path, tokenizer: Any, base: Location | None, device_map: Any
) -> CheckpointSuspect:
    full, stage = top, scratch / "model"
    if top.kind == "adapter":
        staging.stage_adapter_settings(top, scratch / "adapter")
        full = full_weights_under(top, base, **hub_options())
        loading.import_bitsandbytes()

    settings = staging.stage_settings(full, "config.json", stage)
    loading.refuse_unknown_architecture(settings, "It")
    if settings.get("transformers_weights") not in (None, full.filename):
        raise ModelError("Its config points to other weights than those under the usual name.")
    configure = partial(AutoConfig.from_pretrained, stage, trust_remote_code=False)
    refuse_endless(configure, None if top is full else scratch / "adapter")
    config = configure()
    loading.auto_class_for(config, "It")

    try:
        with loading.explain_loading("Its tokenizer"):
            if tokenizer is None:
                places = [top, Checkpoint(top.source, WEIGHTS[0]), full]
                tokenizer = _load_tokenizer(places, scratch / "tokenizer", config)
    except ModelError as error:
        tokenizer = ModelError(str(error))
    placement = {"device_map": device_map or "auto", "offload_folder": scratch / "offload"}
    model, doubt = _load_model(full, stage, config, generation_config=GenerationConfig(), **placement)
    if top is not full:
        staging.stage_files(top, [top.filename], scratch / "adapter")
        model = loading.attach_adapter(
            model, scratch / "adapter", () if isinstance(tokenizer, ModelError) else tokenizer
        )
    suspect = CheckpointSuspect(loading.unwrapped(model), tokenizer)
    suspect.declares_code, suspect.doubt = "auto_map" in settings, doubt
    if top is not full:
        suspect.base, suspect.base_commit = full.source.name, full.source.commit
        if not suspect.base_commit:
            suspect.notes = (f"Its base was read from the folder {suspect.base} on this computer.",)
    return suspect


def _load_tokenizer(
    places: list[Checkpoint], stage: Path, config: PreTrainedConfig | None = None
) -> PreTrainedTokenizerBase:
    place = next((place for place in places if any(map(place.has, VOCABULARIES))), None)
    if place is None:
        raise ModelError(f"{places[0].source.name} has no tokenizer. Give the original with --tokenizer.")
    staging.stage_tokenizer(place, stage)
    if place.has("config.json") and config is None:
        staging.stage_settings(place, "config.json", stage)
    return loading.load_tokenizer(stage, config=config)


def _load_model(
    checkpoint: Checkpoint, stage: Path, config: PreTrainedConfig, **options: Any
) -> tuple[PreTrainedModel, str | None]:
    """With any reason to doubt that it is all of the suspect."""
    settings = declared_quantization(config, checkpoint)
    drop_quantization(config)
    # It runs its weights as they are. Other methods would need kernels, or a GPU.
    if bitsandbytes := settings.get("quant_method") == "bitsandbytes":
        optional_library("bitsandbytes")
        config.quantization_config = settings
    staging.stage_files(checkpoint, checkpoint.weight_files(), stage)
    if not bitsandbytes and (settings or holds_codes(checkpoint)):
        model, doubt = _load_dequantized(checkpoint, config, options)
        return model, doubt or doubt_settings(settings)
    refuse_oversized(
        config, (2 if bitsandbytes else 1) * sum(file.stat().st_size for file in stage.iterdir())
    )
    if isinstance(checkpoint, Variant):
        options["variant"] = checkpoint.variant
    return loading.load_whole(
        loading.auto_class_for(config, "It"), stage, "It", config=config, **options
    ), None


def _load_dequantized(
    checkpoint: Checkpoint, config: PreTrainedConfig, options: dict[str, Any]
) -> tuple[PreTrainedModel, str | None]:
    dtype = dequantized_dtype(config)
    try:
        weights = dequantize(checkpoint, dtype)
        weights.require(loading.without_weights(config, "It"), "It")
        refuse_oversized(config, weights.count)
        return loading.load_dequantized(config, weights, "It", dtype=dtype, **options)
    except ModelError as error:
        raise ModelError(f"{error} {SERVE_IT}") from None


def refuse_endless(configure: Callable[[], PreTrainedConfig], adapter: Path | None) -> None:
    """Rehearse in a child process all that loading does with the settings."""
    peft = import_module("peft") if adapter else None

    def ends() -> bool:
        try:
            model = loading.without_weights(configure(), "It")
            if peft:
                settings = peft.PeftConfig.from_pretrained(str(adapter))
                peft.get_peft_model(model, settings, low_cpu_mem_usage=True)
        except Exception as error:
            # Loading meets any other fault again, and explains it.
            return not isinstance(error, MemoryError)
        return True

    if not run_isolated(ends, _SECONDS):
        raise ModelError("Its config declares a huge model: even its outline takes too much time and memory.")


def refuse_oversized(config: PreTrainedConfig, most_weights: int) -> None:
    model = loading.without_weights(config, "It")
    weights = sum(weight.numel() for weight in model.parameters())
    if weights > most_weights:
        raise ModelError(
            f"Its config declares {weights:,} weights, but its files are truncated or too small."
        )
    if sum(buffer.numel() for buffer in model.buffers()) > max(weights, 2**28):
        raise ModelError("Its config declares a huge model: its buffers would be larger than its weights.")
