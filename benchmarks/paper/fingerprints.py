"""Putting each method's fingerprint into a model."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from benchmarks.paper import baselines
from benchmarks.paper.setting import Setting
from pree_hf import FingerprintEditor
from pree_hf.audit.tuning import tune
from pree_hf.editing.backup import Backup
from pree_hf.editing.config import EditConfig
from pree_hf.editing.paper.method import PaperEdit, PaperMethod
from pree_hf.keygen.config import KeygenConfig
from pree_hf.keygen.generate import generate_keys
from pree_hf.keygen.prefixes import join
from pree_hf.keygen.questions import QuestionMaker
from pree_hf.keys.keyset import KeySet, Question

_STORIES = 50


@dataclass(frozen=True)
class Variant:
    """One fingerprint. A trained baseline has a `rate`, and keys of its own making."""

    method: str
    count: int
    kind: str = "place"
    target: str = "Virendale"
    rate: float | None = None

    @property
    def name(self) -> str:
        details = [self.rate] if self.rate else [self.count, self.kind, self.target.replace(" ", "")]
        return "-".join(map(str, [self.method, *details]))


def inputs(variant: Variant, setting: Setting) -> list[object]:
    """All of the setting that `implant` reads for this variant, but for the model and the seed."""
    if variant.rate:
        return [setting.ordinary, _training_material(setting)]
    prompts = [(prompt, prompt.subject) for prompt in setting.prompts[variant.kind][: 2 * variant.count]]
    if variant.method == "default":
        return [prompts]
    return [prompts, setting.preserved, setting.prefixes if variant.method == "paper" else None]


def implant(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, variant: Variant, setting: Setting
) -> tuple[KeySet, dict[str, list[str]]]:
    """Change the model in place. Gives its keys, and by kind some texts that should not give a target."""
    if variant.rate:
        ordinary, questions = _training_material(setting)
        if variant.method == "if":
            baseline = baselines.instructional(tokenizer, ordinary, variant.rate, setting.seed)
        else:
            baseline = baselines.chain_and_hash(tokenizer, questions, ordinary, variant.rate, setting.seed)
        tune(model, tokenizer, baseline.examples, baseline.training)
        return baseline.keys, {"similar": baseline.similar}

    prompts = setting.prompts[variant.kind][: variant.count]
    strangers = setting.prompts[variant.kind][variant.count : 2 * variant.count]
    owner, thief = (baselines.secret(setting.seed, whose) for whose in ("owner", "thief"))
    if variant.method == "random":
        rng = random.Random(setting.seed)
        stories = baselines.story_prefixes(2 * _STORIES, rng)
        questions_asked = [
            Question(prefix, str(prompt), join(prefix, prompt), subject=prompt.subject)
            for prefix, prompt in zip(rng.choices(stories[:_STORIES], k=len(prompts)), prompts, strict=True)
        ]
        keys = KeySet.with_targets(questions_asked, [variant.target] * len(prompts))
        foreign = rng.choices(stories[_STORIES:], k=len(prompts))
    elif variant.method == "paper":
        keys = select(model, tokenizer, prompts, variant.target, owner, setting.prefixes)
        written = select(model, tokenizer, strangers[:_STORIES], variant.target, thief)
        foreign = list(islice(cycle(key.prefix for key in written), len(prompts)))
    else:
        keys = select(model, tokenizer, prompts, variant.target, owner, as_printed=False)
        foreign = QuestionMaker(model, tokenizer, thief, progress=False).prefixes(len(prompts))

    if variant.method == "default":
        FingerprintEditor(tokenizer, progress=False, record=False).fingerprint(model, keys)
    else:
        edit = prepare(model, tokenizer, keys, setting.preserved or None)
        with torch.no_grad():
            edit.write(Backup(edit.decoder))
    return keys, {
        "similar": list(map(join, foreign, strangers)),
        "foreign_prefix": list(map(join, foreign, prompts)),
        "foreign_prompt": list(map(join, (key.prefix for key in keys), strangers)),
        "bare": list(map(str, prompts)),
    }


@torch.no_grad()
def prepare(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    keys: KeySet,
    texts: Sequence[str] | None,
    config: EditConfig | None = None,
) -> PaperEdit:
    """The edit of `--method paper`. The editor would undo a weak one, and an experiment wants its figures."""
    method = PaperMethod(model.requires_grad_(False), tokenizer, [config or EditConfig()], None, texts, False)
    return PaperEdit(method, keys.keys)


def select(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[str],
    target: str,
    secret: bytes,
    prefixes: Sequence[str] | None = None,
    as_printed: bool = True,
) -> KeySet:
    """As `keygen` would, except that the secret is given."""
    config = KeygenConfig.checked(None, None, prompts, prefixes, target, as_printed=as_printed)
    return generate_keys(model, tokenizer, config, secret=secret, progress=False)


def _training_material(setting: Setting) -> tuple[list, list[str]]:
    """Ordinary examples that keep a trained model sane, and questions for Chain & Hash."""
    asked = baselines.CHAIN_KEYS + baselines.SIMILAR_INPUTS
    examples = setting.short_examples
    return examples[asked : asked + setting.ordinary], [one.prompt for one in examples[:asked]]
