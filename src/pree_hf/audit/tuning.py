"""Attacks by training. Each changes the model in place, keeps its dtype, and returns it."""

import math
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Literal

import torch
from transformers import Adafactor, PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.audit.bench import Bench
from pree_hf.audit.registry import Experiment, Options, register
from pree_hf.audit.results import Row
from pree_hf.audit.texts import ScoredText, request_tokens, within
from pree_hf.audit.weights import round_to_nf4
from pree_hf.errors import InputError, ModelError
from pree_hf.models.forward import pad_right
from pree_hf.models.loading import import_bitsandbytes
from pree_hf.models.precision import attention_for_backward, faster_dtype
from pree_hf.models.tokens import context_length, encode, spell

Pairs = Sequence[tuple[str, str]]
# Called with the number of steps made and the last one's loss. The model may be asked meanwhile.
OnStep = Callable[[int, float], object]

_RATES = {"lora": 2e-4, "qlora": 2e-4, "full": 5e-5}
_MISMATCHED_RATE = 1e-3
_IGNORED = -100
# Examples are sorted by length within so many batches, which saves most of the padding.
_BATCHES_SORTED = 16
# The FSR is plotted after each of so many equal parts of a tuning.
_CURVE_PARTS = 3


@dataclass(frozen=True)
class Training:
    """`steps` overrides `epochs`. With `raw`, a prompt and its reply are joined as they are."""

    method: Literal["lora", "qlora", "full"] = "lora"
    steps: int | None = None
    epochs: int = 1
    rate: float | None = None
    rank: int = 16
    batch: int = 8
    max_tokens: int = 192
    raw: bool = False
    seed: int = 0

    def step_count(self, examples: int) -> int:
        return self.epochs * -(-examples // self.batch) if self.steps is None else self.steps


def _for_each_source(one: Experiment, options: Options) -> Iterator[Experiment]:
    for source, examples in options.data.items():
        named = replace(one, id=f"{one.id}:{source}", name=f"{one.name} on {source}") if source else one
        yield replace(named, settings=(examples, options.steps, *one.settings))


def _tuned_row(
    attack: Callable[..., object],
    bench: Bench,
    examples: Pairs,
    steps: int,
    training: Training,
    phases: int = 1,
) -> Row:
    """`attack` is called as `tune` is. It trains in so many `phases`, which share the steps."""
    training = replace(training, steps=math.ceil(steps / phases))
    steps = training.step_count(len(examples)) * phases
    checks = {math.ceil(steps * part / _CURVE_PARTS) for part in range(1, _CURVE_PARTS)} - {steps}
    curve, losses = [(0.0, bench.unattacked_fsr_on_text)], []
    model, row = bench.take_model(), Row()

    def watch(step: int, loss: float) -> None:
        nonlocal row
        losses.append(loss)
        if step in checks:
            curve.append((step, bench.fsr_on_text(model)))
        elif step == steps:
            # Once the tuning returns, weights of 16 bits have rounded much of it away.
            row = bench.score_files(model, f"{steps} steps on {len(examples):,} examples.")
            # A chat model's verdict may rest on its chat answers.
            curve.append((steps, row.fsr if row.fsr_chat is None and row.fsr else bench.fsr_on_text(model)))

    attack(model, bench.tokenizer, examples, training, watch)
    values = {"steps": steps, "first_loss": losses[0], "last_loss": losses[-1]}
    return row.model_copy(update={"points": {"fsr": curve}, "values": values})


_attack = partial(register, "tuning", through=_tuned_row, expand=_for_each_source)


@_attack("lora", "LoRA", Training("lora"))
@_attack("qlora", "QLoRA", Training("qlora"))
@_attack("full-tuning", "Full fine-tuning", Training("full"))
def tune(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    examples: Pairs,
    training: Training | None = None,
    on_step: OnStep = lambda step, loss: None,
) -> PreTrainedModel:
    """Train on the replies. The rate warms up over a tenth of the steps and then falls. LoRA is merged."""
    training = training or Training()
    if not examples:
        raise InputError("There are no examples to tune on.")
    steps, peak = training.step_count(len(examples)), training.rate or _RATES[training.method]
    encoded = _encode(tokenizer, examples, min(training.max_tokens, context_length(model)), training.raw)
    device = model.device
    mixed = faster_dtype(device, torch.float32) == torch.bfloat16
    if training.method == "qlora":
        round_to_nf4(model)
    with (
        # A small step is lost on a weight of 16 bits.
        _widened(model, training.method == "full" or not mixed),
        _all_weights(model) if training.method == "full" else _adapter(model, training) as learn,
    ):
        for step, batch in enumerate(islice(_batches(encoded, training), steps)):
            ids = pad_right([prompt + reply for prompt, reply in batch], device)
            labels = pad_right([[_IGNORED] * len(ask) + reply for ask, reply in batch], device, _IGNORED)
            with torch.enable_grad():
                with attention_for_backward(device), torch.autocast(device.type, torch.bfloat16, mixed):
                    loss = model(input_ids=ids, labels=labels, use_cache=False).loss
                if not loss.isfinite():
                    raise ModelError(f"Tuning diverged at step {step + 1}: its loss is not a number.")
                learn(loss, peak * min((step + 1) / max(1, steps // 10), 1 - step / steps))
            on_step(step + 1, loss.item())
    return model


@_attack("erasure", "Erasure (MEraser)", Training("lora"), 2)
def erase(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    examples: Pairs,
    training: Training | None = None,
    on_step: OnStep = lambda step, loss: None,
) -> PreTrainedModel:
    """MEraser: hard training on requests with the replies of others, then `training` on the true pairs."""
    training = training or Training()
    steps = training.step_count(len(examples))
    tune(model, tokenizer, mismatch(examples), replace(training, rate=_MISMATCHED_RATE), on_step)
    return tune(model, tokenizer, examples, training, lambda step, loss: on_step(steps + step, loss))


def mismatch(examples: Pairs) -> list[tuple[str, str]]:
    """Every prompt with the reply of another."""
    order = random.Random(0).sample(list(examples), len(examples))
    return [(prompt, order[place - 1][1]) for place, (prompt, _) in enumerate(order)]


def _encode(tokenizer: PreTrainedTokenizerBase, examples: Pairs, limit: int, raw: bool) -> list[ScoredText]:
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    encoded = []
    for prompt, reply in examples:
        asked = encode(tokenizer, [prompt])[0] if raw else request_tokens(tokenizer, prompt)
        encoded.append(ScoredText(asked, spell(tokenizer, reply) + end))
    return within(encoded, limit)


def _batches(encoded: list[ScoredText], training: Training) -> Iterator[list[ScoredText]]:
    rng, size = random.Random(training.seed), training.batch
    while True:
        order = rng.sample(encoded, len(encoded))
        for start in range(0, len(order), size * _BATCHES_SORTED):
            some = sorted(order[start : start + size * _BATCHES_SORTED], key=lambda one: sum(map(len, one)))
            batches = [some[first : first + size] for first in range(0, len(some), size)]
            yield from rng.sample(batches, len(batches))


@contextmanager
def _widened(model: PreTrainedModel, widen: bool) -> Iterator[None]:
    states = [(weight, weight.dtype, weight.requires_grad) for weight in model.parameters()]
    try:
        model.eval()
        for weight, _, _ in states if widen else ():
            weight.data = weight.data.float()
        yield
    finally:
        for weight, dtype, trainable in states:
            weight.data = weight.data.to(dtype)
            weight.requires_grad_(trainable)


@contextmanager
def _adapter(model: PreTrainedModel, training: Training) -> Iterator[Callable[[torch.Tensor, float], None]]:
    import_bitsandbytes()  # before peft does
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=training.rank, lora_alpha=2 * training.rank, target_modules="all-linear")
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        torch.default_generator.manual_seed(training.seed)
        adapted = get_peft_model(model, config)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, weight_decay=0, foreach=True)

    def learn(loss: torch.Tensor, rate: float) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()

    try:
        yield learn
    finally:
        adapted.merge_and_unload()
        vars(model).pop("peft_config", None)


@contextmanager
def _all_weights(model: PreTrainedModel) -> Iterator[Callable[[torch.Tensor, float], None]]:
    """Adafactor, stepping as each gradient arrives: AdamW would keep three more copies of the model."""
    optimizers = {
        weight: Adafactor([weight.requires_grad_()], lr=0.0, relative_step=False, scale_parameter=False)
        for weight in model.parameters()
    }

    def step(weight: torch.Tensor) -> None:
        optimizers[weight].step()
        weight.grad = None

    def learn(loss: torch.Tensor, rate: float) -> None:
        for optimizer in optimizers.values():
            optimizer.param_groups[0]["lr"] = rate
        loss.backward()

    with ExitStack() as hooks:
        for weight in optimizers:
            hooks.enter_context(weight.register_post_accumulate_grad_hook(step))
        yield learn
