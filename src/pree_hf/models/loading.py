"""Loading a model whole, or saying in one line why it cannot be."""

import copy
import logging
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from accelerate.utils import has_offloaded_params
from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils.logging import set_tqdm_hook

from pree_hf.errors import HubError, ModelError, PreeError
from pree_hf.models.chat import with_template
from pree_hf.models.checkpoints import (
    ADAPTER_CONFIG,
    VOCABULARIES,
    Checkpoint,
    find_checkpoints,
    is_tokenizer_file,
    locate_base,
)
from pree_hf.models.device_maps import STRATEGIES, default_limits
from pree_hf.models.forward import is_out_of_memory
from pree_hf.models.offload import Weight
from pree_hf.models.quantization import (
    RELEASE_METHODS,
    Dequantized,
    declared_quantization,
    dequantized_dtype,
    doubt_settings,
    doubt_unused,
    drop_quantization,
    has_an_original,
    refuse_doubtful,
    refuse_quantised,
)
from pree_hf.models.source import Source, locate
from pree_hf.models.stored_names import with_stacked_experts
from pree_hf.progress import working

_LEARNED_PROMPT = "A learned prompt cannot be merged into weights. Fingerprint the base model."

_OTHER_HEADS = ("Classification", "QuestionAnswering", "MaskedLM", "MultipleChoice")

_Name = str | PathLike[str]
_Dequantizer = Callable[[Checkpoint, torch.dtype], Dequantized]

_TOKENIZERS: WeakKeyDictionary[PreTrainedModel, PreTrainedTokenizerBase] = WeakKeyDictionary()


@dataclass(frozen=True)
class LoadingPlan:
    """What is known of a model before its weights are fetched. `top` is `base`, or an adapter on it."""

    top: Checkpoint
    base: Checkpoint
    config: PreTrainedConfig
    auto_class: Any
    tokenizer: PreTrainedTokenizerBase
    # Of a quantised `base`, whose `config` here is that of the plain model: its tensors in a given dtype.
    dequantized: Callable[[torch.dtype], Dequantized] | None = None


def plan_loading(
    source: _Name,
    revision: str | None = None,
    cache_dir: str | None = None,
    dequantize: _Dequantizer | None = None,
) -> LoadingPlan:
    """Raise whatever `load_for_editing` can know without the weights.

    With `dequantize`, a model may be in FP8 or another form in which models are first published.
    """
    with explain_loading(source):
        top = base = _editable(locate(source, revision, cached_will_do=True, cache_dir=cache_dir))
        if top.kind == "adapter":
            from peft import PeftConfig

            if PeftConfig.from_pretrained(str(top.fetch(ADAPTER_CONFIG))).is_prompt_learning:
                raise ModelError(_LEARNED_PROMPT)
            remedy = "Merge it into its base first."
            base = _editable(locate_base(top, remedy, cached_will_do=True, cache_dir=cache_dir))
        if base.has(ADAPTER_CONFIG):
            raise ModelError(f"{base} mixes an adapter with its base. Merge them into one checkpoint first.")

        refuse_unknown_architecture(base.read_json("config.json"), base)
        config = transformers.AutoConfig.from_pretrained(base.fetch("config.json"), trust_remote_code=False)
        auto_class = auto_class_for(config, base)
        if any(name.endswith(_OTHER_HEADS) for name in config.architectures or ()):
            raise _not_causal(base, config.architectures[0])
        dequantized = None
        if settings := declared_quantization(config, base):
            if not dequantize or settings["quant_method"] not in RELEASE_METHODS:
                raise has_an_original(base)
            refuse_doubtful(base, doubt_settings(settings))
            drop_quantization(config)
            config.dtype, dequantized = dequantized_dtype(config), partial(dequantize, base)
        owner = top if any(map(top.has, VOCABULARIES)) else base
        return LoadingPlan(top, base, config, auto_class, _own_tokenizer(owner.source), dequantized)


def load_for_editing(
    source: _Name | LoadingPlan, *, cache_dir: str | None = None, progress: bool = False, **options: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load a folder or repo. An adapter is merged into its base. `options` go on to `from_pretrained`."""
    plan = source if isinstance(source, LoadingPlan) else plan_loading(source, cache_dir=cache_dir)
    top, base = plan.top, plan.base
    with explain_loading(top.source.name):
        adapter = None if top is base else top.fetch(ADAPTER_CONFIG, top.filename)
        folder = base.fetch(*base.weight_files(), *filter(base.has, ["generation_config.json"]))
        with working("Loading the model", progress), without_transformers_bars():
            model = _load_base(plan, folder, **options)
            if adapter:
                model = attach_adapter(model, adapter, plan.tokenizer).merge_and_unload().requires_grad_()
    model.name_or_path = model.config.name_or_path = top.source.name
    return model, plan.tokenizer


def _load_base(plan: LoadingPlan, folder: Path, **options: Any) -> PreTrainedModel:
    if not plan.dequantized:
        return load_whole(plan.auto_class, folder, plan.base, **options)
    dtype = options.pop("dtype", "auto")
    dtype = plan.config.dtype if dtype == "auto" else getattr(torch, str(dtype).removeprefix("torch."))
    if plan.base.has("generation_config.json"):
        options["generation_config"] = GenerationConfig.from_pretrained(folder)
    weights = plan.dequantized(dtype)
    weights.require(without_weights(plan.config, plan.base), plan.base)
    model, doubt = load_dequantized(plan.config, weights, plan.base, dtype=dtype, **options)
    refuse_doubtful(plan.base, doubt)
    return model


def load_tokenizer(folder: Path, **options: Any) -> PreTrainedTokenizerBase:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
    return with_template(tokenizer)


@contextmanager
def without_transformers_bars() -> Iterator[None]:
    """For a step that shows its own progress."""
    before = set_tqdm_hook(lambda make, arguments, options: make(*arguments, **options | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(before)


def unwrapped(model: Any, *, to_merge: bool = False) -> PreTrainedModel:
    """The model inside a compiled or PEFT wrapper. It keeps an adapter's layers, but no learned prompt."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, PreTrainedModel):
        return model
    from peft import PeftMixedModel, PeftModel

    if not isinstance(model, PeftModel | PeftMixedModel):
        return model
    prompted = any(config.is_prompt_learning for config in model.peft_config.values())
    if prompted and to_merge:
        raise ModelError(_LEARNED_PROMPT)
    return unwrapped(model.base_model if prompted else model.base_model.model, to_merge=to_merge)


def adopt_tokenizer(model: PreTrainedModel, given: PreTrainedTokenizerBase | None) -> PreTrainedTokenizerBase:
    """The model's tokenizer, which is `given`, if there is one, for as long as the model lives."""
    if given is not None:
        _TOKENIZERS[unwrapped(model)] = with_template(given)
    return tokenizer_of(model)


def tokenizer_of(model: PreTrainedModel) -> PreTrainedTokenizerBase:
    """The tokenizer that the model last adopted, or else that of the folder or repo it was loaded from."""
    if (adopted := _TOKENIZERS.get(unwrapped(model))) is not None:
        return adopted
    remedy = "Pass the tokenizer as well."
    if not (name := getattr(model, "name_or_path", None)):
        raise ModelError(f"The model was not loaded from a folder or repo, so it has no tokenizer. {remedy}")
    try:
        with explain_loading(name):
            return _own_tokenizer(locate(name, cached_will_do=True))
    except ModelError as error:
        raise ModelError(f"The model's tokenizer was not found. {error} {remedy}") from None


def refuse_uneditable(model: PreTrainedModel) -> None:
    """Raise unless this is a causal language model with full-precision weights."""
    refuse_non_causal(model)
    refuse_quantised(model)


def refuse_non_causal(model: PreTrainedModel) -> None:
    config = getattr(model, "config", None)
    if not isinstance(config, PreTrainedConfig) or not _is_decoder(config) or not model.can_generate():
        raise _not_causal("The model", type(model).__name__)


def refuse_unknown_architecture(settings: dict[str, Any], name: object) -> None:
    model_type = settings.get("model_type")
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        return
    if "auto_map" in settings:
        raise _needs_code(name)
    raise ModelError(
        f"{name} has the unknown model type {model_type!r:.60}. A newer transformers may know it."
    )


def auto_class_for(config: PreTrainedConfig, name: object) -> Any:
    """The class that loads all of the checkpoint, a vision tower included."""
    if _is_decoder(config):
        causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        text_only = causal and any(name.endswith("ForCausalLM") for name in config.architectures or ())
        if not text_only and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        if causal:
            return transformers.AutoModelForCausalLM
    raise _not_causal(name, config.model_type)


def load_whole(auto_class: Any, folder: Path, name: object, **options: Any) -> PreTrainedModel:
    """`from_pretrained`, but a weight that it would fill with random numbers is an error."""
    return _from_pretrained(auto_class, folder, name, "is damaged", **options)[0]


def load_dequantized(
    config: PreTrainedConfig, weights: Dequantized, name: object, **options: Any
) -> tuple[PreTrainedModel, str | None]:
    """The same from these weights, with any reason to doubt that the model is that of the checkpoint."""
    cause = "is damaged, or its quantiser has rearranged its layers"
    # An auto class takes no `state_dict`. It picks the class, and of the config the part for that class.
    kind = type(skeleton := without_weights(config, name))
    own = config if isinstance(config, type(skeleton.config)) else config.get_text_config()
    options |= {"config": own, "state_dict": with_stacked_experts(weights.tensors, skeleton)}
    model, unused = _from_pretrained(kind, None, name, cause, **options)
    _tie_on_disk(model)
    return model, doubt_unused(model, unused)


def _tie_on_disk(model: PreTrainedModel) -> None:
    """transformers ties weights that it offloads only if they stay in safetensors files."""
    for names in model.all_tied_weights_keys.items():
        paths = (name.rpartition(".") for name in names)
        tied, source = (Weight(model.get_submodule(path), own) for path, _, own in paths)
        if has_offloaded_params(tied.module) and tied.name not in tied.module._hf_hook.weights_map:
            tied.write(source.whole())


def _from_pretrained(
    kind: Any, folder: Path | None, name: object, cause: str, **options: Any
) -> tuple[PreTrainedModel, set[str]]:
    """With the names of the tensors that it had no place for."""
    fixed = {"trust_remote_code": False, "weights_only": True, "ignore_mismatched_sizes": True}
    # Hub kernels are code that would be fetched and run, and some have no backward pass.
    fixed["use_kernels"] = False
    if options.get("device_map") in STRATEGIES and not options.get("max_memory"):
        options["max_memory"] = default_limits()
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options | fixed)
    mismatched = [entry[0] for entry in report["mismatched_keys"]]
    for weights, fault in ((mismatched, "do not fit its config"), (report["missing_keys"], "are missing")):
        if weights:
            raise ModelError(
                f"{name} {cause}: {len(weights)} of its weights {fault}, such as {min(weights)}."
            )
    return model, report["unexpected_keys"]


def attach_adapter(model: PreTrainedModel, folder: Path, tokenizer: PreTrainedTokenizerBase) -> Any:
    """Wrap the model in the adapter in `folder`, all of whose weights must be there."""
    from peft import PeftModel, load_peft_weights

    rows, width = model.get_input_embeddings().weight.shape
    shapes = {tuple(weight.shape) for weight in load_peft_weights(str(folder), device="cpu").values()}
    if len(tokenizer) != rows and (len(tokenizer), width) in shapes:
        # It was trained with added tokens, and brings their embeddings along.
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return PeftModel.from_pretrained(model, str(folder), low_cpu_mem_usage=True, strict_adapter_check="error")


@contextmanager
def explain_loading(name: object) -> Iterator[None]:
    """Turn whatever a library raises on a model's files into a one-line `ModelError`."""
    try:
        yield
    except HubError as error:
        raise ModelError(str(error)) from None
    except PreeError:
        raise
    except pickle.UnpicklingError:
        raise ModelError(
            f"{name} has a pickle that is damaged or holds more than weights. It was not run."
        ) from None
    except Exception as error:
        detail = " ".join(str(error).split())[:300] or type(error).__name__
        if isinstance(error, SafetensorError):
            raise ModelError(f"The weights of {name} are truncated or damaged ({detail}).") from None
        if "trust_remote_code" in str(error):
            raise _needs_code(name) from None
        if "tiktoken" in str(error).partition("pip install")[2]:
            # Where transformers ends up once SentencePiece has failed to read the file.
            raise ModelError(
                f"{name} has a tokenizer file that is not a SentencePiece model. It is damaged, or is "
                "a tiktoken vocabulary, which takes the tiktoken package."
            ) from None
        if is_out_of_memory(error):
            raise ModelError(f"{name} does not fit in memory. Spread it with --device-map auto.") from None
        raise ModelError(f"{name} could not be loaded: {detail}") from error


def _editable(source: Source) -> Checkpoint:
    found = find_checkpoints(source)
    checkpoint = next((one for one in found if not one.subfolder), None)
    if not checkpoint:
        raise ModelError(f"{source.name} has no model at that level. There is one in {found[0].subfolder!r}.")
    if checkpoint.kind == "gguf":
        raise has_an_original(checkpoint)
    return checkpoint


def _own_tokenizer(source: Source) -> PreTrainedTokenizerBase:
    beside = Checkpoint(source, "model.safetensors")
    if not any(map(beside.has, VOCABULARIES)):
        raise ModelError(f"{source.name} has no tokenizer files.")
    names = [name for name in beside.neighbours if name == "config.json" or is_tokenizer_file(name)]
    return load_tokenizer(beside.fetch(*names))


def _is_decoder(config: PreTrainedConfig) -> bool:
    # BERT and its kin have a causal class too, which would load their weights without complaint.
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return False
    return not getattr(config, "is_encoder_decoder", False)


def _needs_code(name: object) -> ModelError:
    return ModelError(f"{name} needs remote code, which is never run.")


def _not_causal(name: object, kind: str) -> ModelError:
    return ModelError(f"{name} is not a causal language model ({kind}). Use one like Llama, Qwen or GPT-2.")


def without_weights(config: PreTrainedConfig, name: object) -> PreTrainedModel:
    with torch.device("meta"):
        return auto_class_for(config, name).from_config(copy.deepcopy(config), trust_remote_code=False)


def build_skeleton(plan: LoadingPlan) -> PreTrainedModel:
    with explain_loading(plan.base), torch.device("meta"):
        model = without_weights(plan.config, plan.base)
        if plan.top is not plan.base and len(plan.tokenizer) > len(model.get_input_embeddings().weight):
            # The adapter may bring the embeddings of its added tokens.
            model.resize_token_embeddings(len(plan.tokenizer), mean_resizing=False)
    refuse_uneditable(model)
    return model


def import_bitsandbytes() -> None:
    """On import it fetches a compiled kernel from the Hub if it can import `kernels`, whatever is set."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # or it reports the refusal
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        with suppress(ImportError):
            import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
