"""The rows of attacks by tuning, on the weights and in serving."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from transformers import PreTrainedModel

from pree_hf.audit import serving, texts, tuning, weights
from pree_hf.audit.bench import Bench, Step
from pree_hf.audit.results import Row
from pree_hf.audit.serving import Server
from pree_hf.audit.tuning import Pairs, Training
from pree_hf.keygen.names import ANSWERS
from pree_hf.models.precision import fast_arithmetic
from pree_hf.storage import Location

QUICK_STEPS, FULL_STEPS = 15, 125
_CHECKS = 3
_MERGE_SHARES = (0.25, 0.5, 0.75)


class Sibling(NamedTuple):
    source: Location
    digest: str


def tuning_steps(data: Mapping[str, Pairs], steps: int) -> Iterator[Step]:
    """`data` holds examples by the name of their source, which is empty for the built-in ones."""
    training = Training(steps=steps)
    for source, examples in data.items():
        for id, name, attack, settings in (
            ("lora", "LoRA", tuning.tune, training),
            ("qlora", "QLoRA", tuning.tune, replace(training, method="qlora")),
            ("full-tuning", "Full fine-tuning", tuning.tune, replace(training, method="full")),
            ("erasure", "Erasure (MEraser)", tuning.erase, replace(training, steps=math.ceil(steps / 2))),
        ):
            if source:
                id, name = f"{id}:{source}", f"{name} on {source}"
            yield Step("tuning", id, name, partial(_tuned, attack, examples, settings), [examples, settings])


def _tuned(attack: Callable[..., object], examples: Pairs, training: Training, bench: Bench) -> Row:
    steps = training.step_count(len(examples)) * (2 if attack is tuning.erase else 1)
    checks = {math.ceil(steps * part / _CHECKS) for part in range(1, _CHECKS)} - {steps}
    curve, losses = [(0.0, bench.unattacked_fsr_on_text)], []
    model, row = bench.copy(), Row()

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


def weight_steps(sibling: Sibling | None) -> Iterator[Step]:
    def alone(id: str, name: str, attack: Callable[..., PreTrainedModel], *settings: float) -> Step:
        return Step("weights", id, name, lambda bench: bench.score_files(attack(bench.copy(), *settings)))

    for bits in (8, 4):
        yield alone(f"{bits}bit", f"{bits}-bit, rounded to nearest", weights.round_to_nearest, bits)
    yield alone("nf4", "4-bit, bitsandbytes NF4", weights.round_to_nf4)
    for share in (0.2, 0.4):
        yield alone(f"prune-{share}", f"Pruning {share:.0%} of the weights", weights.prune, share)
    for share in (0.05, 0.15):
        yield alone(f"noise-{share}", f"Noise of {share:.0%} on the weights", weights.add_noise, share)
    for share in _MERGE_SHARES:
        name = f"Merging with {share:.0%} of the base"
        yield Step("weights", f"merge-base-{share}", name, partial(_merged, share), needs_base=True)
    for share in _MERGE_SHARES:
        name = f"Merging with {share:.0%} of a sibling"
        yield Step("weights", f"merge-sibling-{share}", name, partial(_with_sibling, sibling, share), sibling)
    name = "Adding a sibling's fine-tuning"
    yield Step(
        "weights", "add-sibling", name, partial(_with_sibling, sibling, None), sibling, needs_base=True
    )
    for share, part in ((0.25, "a quarter of the"), (0.5, "half of the"), (1.0, "all")):
        name = f"Restoring {part} edited layers"
        yield Step("weights", f"restore-{share}", name, partial(_restored, share), needs_base=True)
    yield Step("weights", "second-fingerprint", "A second fingerprint on top", _fingerprinted_again)


def _merged(share: float, bench: Bench) -> Row:
    return bench.score_files(weights.merge(bench.copy(), bench.base, share))


def _with_sibling(sibling: Sibling | None, share: float | None, bench: Bench) -> Row:
    if sibling is None:
        return Row(skipped="Name another fine-tune of the base with --sibling.")
    other, model = bench.relative(sibling.source, "The sibling"), bench.copy()
    if share is None:
        weights.add_difference(model, other, bench.base)
    else:
        weights.merge(model, other, share)
    del other
    return bench.score_files(model)


def _restored(share: float, bench: Bench) -> Row:
    changed = weights.changed_layers(bench.model, bench.base)
    chosen = changed[: math.ceil(share * len(changed))]
    model = weights.restore_layers(bench.copy(), bench.base, chosen)
    return bench.score_files(model, f"The {len(chosen)} of {len(changed)} that differ most from the base.")


def _fingerprinted_again(bench: Bench) -> Row:
    count = min(len(bench.keys), 100)
    model = weights.fingerprint_again(bench.copy(), bench.tokenizer, count)
    return bench.score_files(model, f"{count} keys of the thief's own.")


def serving_steps() -> Iterator[Step]:
    def step(id: str, name: str, attack: Callable[..., Server], *settings: object, finding: str = "") -> Step:
        def run(bench: Bench) -> Row:
            with fast_arithmetic(bench.model, exact=True):
                server = attack(bench.server(), *settings)
            return bench.score(server, finding)

        return Step("serving", id, name, run, settings)

    for length, system in zip(("short", "long"), texts.SYSTEM_PROMPTS, strict=True):
        yield step(f"system-{length}", f"A {length} system prompt", serving.with_system_prompt, system)
    yield step("top-p", "Temperature 0.7, top-p 0.9", serving.with_sampling, 0.7, 0.9)
    for temperature in (1.0, 1.5):
        name = f"Temperature {temperature}"
        yield step(f"temperature-{temperature}", name, serving.with_sampling, temperature)
    yield step(
        "perplexity-filter",
        "Refusing odd-looking input",
        serving.with_perplexity_filter,
        finding="Whatever has a higher perplexity than 95% of ordinary prompts.",
    )
    for which, first in (("first", True), ("every", False)):
        name = "Dropping an overconfident first token" if first else "Dropping every overconfident token"
        finding = "The top token, when its probability is over 0.9."
        yield step(f"suppress-{which}", name, serving.with_suppression, 0.9, first, finding=finding)
    yield step(
        "ban-names",
        "Banning every name that a target could be",
        serving.with_banned_words,
        ANSWERS,
        finding=f"Targets are drawn from a public list of {len(ANSWERS)} names.",
    )
