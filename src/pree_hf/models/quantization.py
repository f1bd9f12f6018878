"""What a config says of its quantisation, and whether weights that are dequantised give the same model."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from pree_hf.errors import ModelError
from pree_hf.models.checkpoints import Checkpoint

# Some models are published in no other form than these.
RELEASE_METHODS = ("fp8", "fbgemm_fp8", "mxfp4", "mxfp8", "compressed-tensors", "modelopt")
_METHODS = (*RELEASE_METHODS, "gptq", "awq", "auto-round", "bitsandbytes")
# By which activations are rotated while the model runs.
_ROTATIONS = ("transform_config", "rotation")
# Older checkpoints of ModelOpt say only there that they are quantised.
_MODELOPT_CONFIG = "hf_quant_config.json"

_DEQUANTIZING_CONFIGS = {
    "fp8": "FineGrainedFP8Config",
    "mxfp4": "Mxfp4Config",
    "compressed-tensors": "CompressedTensorsConfig",
}

# For rounding the activations or the KV cache, which a dequantised model leaves as they are.
is_activation_scale = re.compile(
    r".*[._](activation_scale|(input|output)_((global_)?scale(_ub)?|zero_point))"
    r"|.*\.(q|k|v|kv|prob)_(scale|zero_point)"
).fullmatch
_is_weight_scale = re.compile(
    r".*(_scale_inv|\.weight_(scale(_2)?|global_scale|zero_point|g_idx|shape))"
).fullmatch
# Masks and tables that older versions of transformers stored, and that every loader now computes.
is_obsolete = re.compile(
    r".*\.(rotary_emb\.inv_freq|position_ids|(attn|attention)\.(masked_)?bias)"
).fullmatch
_LAYER = re.compile(r"(.*?\.\d+)\.")


class LazyTensor(Protocol):
    """Like a slice of safetensors, which transformers reads only when it knows where that is to go."""

    @property
    def file(self) -> str: ...

    def get_shape(self) -> list[int]: ...

    def __getitem__(self, index: Any) -> torch.Tensor: ...


def share_of(whole: torch.Tensor, index: Any) -> torch.Tensor:
    """What indexing a lazy tensor gives. One rank's share must not keep the whole alive."""
    return whole if index is Ellipsis else whole[index].clone()


@dataclass(frozen=True)
class Dequantized:
    """A checkpoint's tensors, with the names and shapes that they had before it was quantised."""

    tensors: Mapping[str, LazyTensor]
    # Why a matrix is not among them, if one is not.
    fault: str | None = None

    @property
    def count(self) -> int:
        return sum(torch.Size(one.get_shape()).numel() for one in self.tensors.values())

    def require(self, skeleton: PreTrainedModel, name: object) -> None:
        """Raise unless the model can do without the matrices that are not read."""
        if self.fault and self.count < skeleton.num_parameters():
            raise ModelError(f"{name} is quantised in a form that is not read. {self.fault}")


def is_scale(name: str) -> bool:
    return bool(is_activation_scale(name) or _is_weight_scale(name))


def quantization_of(config: PreTrainedConfig) -> dict[str, Any]:
    found: Any = next(filter(None, (getattr(one, "quantization_config", None) for one in _parts(config))), {})
    return dict(found if isinstance(found, dict) else vars(found))


def declared_quantization(config: PreTrainedConfig, checkpoint: Checkpoint) -> dict[str, Any]:
    """The settings, with their `quant_method` in lower case. Empty if the checkpoint declares none."""
    if not (settings := quantization_of(config)):
        return {"quant_method": "modelopt"} if checkpoint.has(_MODELOPT_CONFIG) else {}
    # MLX names no method, and older versions of bitsandbytes and ModelOpt did not.
    usual = "modelopt" if checkpoint.has(_MODELOPT_CONFIG) else None
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        usual = "bitsandbytes"
    method = settings.get("quant_method", usual)
    return settings | {"quant_method": method and str(method).lower()}


def drop_quantization(config: PreTrainedConfig) -> None:
    for one in _parts(config):
        for name in "quantization_config", "compression_config", "quantization":
            vars(one).pop(name, None)


def dequantized_dtype(config: PreTrainedConfig) -> torch.dtype:
    """float32 would double the memory for weights that have a few bits."""
    return torch.float16 if config.dtype == torch.float16 else torch.bfloat16


def doubt_settings(settings: dict[str, Any]) -> str | None:
    """Why the dequantised weights alone may not be the model that these settings describe."""
    if (method := settings.get("quant_method")) and method not in _METHODS:
        return f"it is quantised with {method!r:.40}, a method that is not known here"
    if rotation := next(filter(settings.get, _ROTATIONS), None):
        return f"its quantisation has a {rotation}, which is not applied here"
    return None


def doubt_unused(model: PreTrainedModel, unused: Iterable[str]) -> str | None:
    """The same for tensors that the model has no place for. In its layers, they may scale or rotate."""
    layers = {name for name, _ in model.named_modules()}
    for name in sorted(unused):
        layer = _LAYER.match(name)
        # AutoGPTQ gives every layer a bias, of zeros if it had none.
        if layer and layer[1] in layers and not (name.endswith(".bias") or is_obsolete(name)):
            return f"its quantisation has tensors such as {name!r:.100}, which are not applied here"
    return None


def refuse_quantised(model: PreTrainedModel) -> None:
    """A model that was loaded with `dequantize=True` may keep its settings and its scales."""
    settings = quantization_of(model.config)
    method = settings.get("quant_method")
    if not (_is_packed(model) or (settings and method not in RELEASE_METHODS)):
        # Its rotations are modules, which no plain checkpoint could hold.
        rotates = any(
            type(one).__module__.startswith("compressed_tensors.transform") for one in model.modules()
        )
        refuse_doubtful("The model", doubt_settings(settings | ({"rotation": True} if rotates else {})))
    elif method not in RELEASE_METHODS:
        raise has_an_original("The model")
    else:
        remedy = "Run `pree-hf fingerprint` on its folder or repo, which dequantises it."
        if name := _DEQUANTIZING_CONFIGS.get(getattr(method, "value", method)):
            remedy = f"Load it with from_pretrained(..., quantization_config={name}(dequantize=True))."
        raise ModelError(f"The model's weights are still quantised, and cannot be edited. {remedy}")


def finish_dequantizing(model: PreTrainedModel) -> None:
    """Drop what `dequantize=True` may leave, with which the model would be saved as a quantised one."""
    if _is_packed(model):
        return
    drop_quantization(model.config)
    if getattr(model, "is_quantized", None) is False:
        # Older versions of transformers would undo on saving all that they did on loading.
        vars(model).pop("_weight_conversions", None)
    for module in model.modules():
        # compressed-tensors goes on rounding the activations, and stops their gradients.
        if hasattr(module, "quantization_scheme"):
            vars(module)["quantization_enabled"] = False
            for name in [name for name, _ in module.named_parameters(recurse=False) if is_scale(f".{name}")]:
                delattr(module, name)


def refuse_doubtful(name: object, doubt: str | None) -> None:
    if doubt:
        raise ModelError(f"{name} cannot be dequantised: {doubt}. Export it in bfloat16 with its own tools.")


def has_an_original(name: object) -> ModelError:
    return ModelError(
        f"{name} has quantised weights, which cannot be edited. Fingerprint the original, then quantise that."
    )


def _is_packed(model: PreTrainedModel) -> bool:
    return getattr(model, "is_quantized", False) or any(
        not weight.is_floating_point() or weight.element_size() < 2
        for name, weight in model.named_parameters()
        if not is_scale(name)
    )


def _parts(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            yield from _parts(part)
