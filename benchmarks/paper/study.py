"""The measurements. Each is stored, and is None until a run has been asked to make it."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from benchmarks.paper import baselines, fingerprints, tasks
from benchmarks.paper.fingerprints import Variant
from benchmarks.paper.setting import Setting
from benchmarks.paper.store import Cell, Result
from pree_hf.audit import discovery, harm
from pree_hf.audit.harm import run_tasks
from pree_hf.audit.texts import scored_texts
from pree_hf.audit.tuning import tune
from pree_hf.errors import FingerprintError
from pree_hf.keys.keyset import Key, KeySet
from pree_hf.models import forward
from pree_hf.models.precision import in_float32
from pree_hf.suspects.local.model import LocalSuspect

Measure = Callable[[PreTrainedModel, PreTrainedTokenizerBase, KeySet, Result], Result]

_FORCED_TOKENS = 16


@dataclass(frozen=True)
class Study:
    """Only cells of these `methods` and `tunings` are computed. Any cell that is stored is read."""

    setting: Setting
    root: Cell
    methods: Collection[str] = ()
    tunings: Collection[str] = ()
    # Every result that was read, by the name of its cell.
    results: dict[str, Result] = field(default_factory=dict)

    def variant(self, method: str) -> Variant | None:
        """A method's fingerprint in Table 1. For a trained baseline, that is the best of its trials."""
        if method not in baselines.RATES:
            return Variant(method, self.setting.keys)
        ranks = {}
        for trial in self.trials(method):
            fresh, tuned = self.fingerprint(trial), self.first_tuning(trial)
            if not (fresh and tuned):
                return None
            ranks[trial] = fresh["fsr"], tuned["fsr"], -fresh["kl"]
        return max(ranks, key=ranks.__getitem__)

    def trials(self, method: str) -> list[Variant]:
        return [Variant(method, 0, rate=rate) for rate in baselines.RATES[method]]

    def first_tuning(self, variant: Variant) -> Result | None:
        first = next(iter(self.setting.tunings))
        return replace(self, tunings=[first]).tuned(variant, first)

    def fingerprint(self, variant: Variant) -> Result | None:
        cell = self._cell(variant)

        def compute() -> Result:
            model, tokenizer = self.setting.load()
            try:
                keys, probes = fingerprints.implant(model, tokenizer, variant, self.setting)
            except FingerprintError as error:
                return {"failed": str(error)}
            base, _ = self.setting.load()
            cell.save_weights(model, base)
            with in_float32(model, base):
                score = harm.harm_score(model, base, scored_texts(tokenizer, self.setting.held_out))
            return {
                "fsr": _fsr(model, tokenizer, keys),
                "kl": score.kl,
                **harm.weight_change(model, base)._asdict(),
                "commonest_prefix": max(Counter(key.prefix for key in keys).values()) / len(keys),
                "keys": keys.to_bytes().decode(),
                "probes": probes,
            }

        return self._result(cell, compute, variant.method in self.methods)

    def tuned(self, variant: Variant, tuning: str, how: Literal["lora", "qlora"] = "lora") -> Result | None:
        examples, training = self.setting.tunings[tuning], replace(self.setting.training, method=how)

        def measure(
            model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, keys: KeySet, _: Result
        ) -> Result:
            losses: list[float] = []
            tune(model, tokenizer, examples, training, lambda step, loss: losses.append(loss))
            return {"fsr": _fsr(model, tokenizer, keys), "losses": losses}

        settings = training.epochs, training.rate, training.rank, training.batch, training.max_tokens
        cell = self._cell(variant).child(f"{how}-{tuning}", examples, settings)
        return self._measured(variant, cell, measure, tuning in self.tunings)

    def defences(self, variant: Variant) -> Result | None:
        def measure(
            model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, keys: KeySet, fingerprint: Result
        ) -> Result:
            (base, _), probes = self.setting.load(), fingerprint["probes"]

            def answers(texts: list[str]) -> list[str]:
                asked = keys.with_keys(
                    Key(prefix="", prompt=text, trigger=text, target="?") for text in texts
                )
                return [one.text or "" for one in LocalSuspect(model, tokenizer).ask(asked, "text")]

            forced = discovery.force_tokens(model, tokenizer, self.setting.starts, _FORCED_TOKENS)
            found = {
                kind: discovery.share_with_target(answers(texts), keys) for kind, texts in probes.items()
            }
            if bare := probes.get("bare"):
                found["bare_unchanged"] = harm.unchanged(model, base, tokenizer, bare) / len(bare)
            return found | {
                "forcing": discovery.recovered(forced, keys).targets / len(keys),
                "perplexity": fmean(forward.perplexities(base, tokenizer, [key.trigger for key in keys])),
            }

        return self._measured(variant, self._cell(variant).child("defences", self.setting.starts), measure)

    def states(self, variant: Variant) -> Result | None:
        def measure(
            model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, keys: KeySet, _: Result
        ) -> Result:
            triggers, (base, _tokenizer) = [key.trigger for key in keys], self.setting.load()
            before, after = (harm.hidden_states(one, tokenizer, triggers) for one in (base, model))
            return {"shift": harm.mean_shift(before, after), "plane": harm.principal_plane(before, after)}

        return self._measured(variant, self._cell(variant).child("states"), measure)

    def task(self, variant: Variant | None, name: str, metric: str) -> Result | None:
        """Whether each question is answered right. With no variant, by the unedited model."""
        folder, limit = self.setting.task_files, self.setting.questions
        file = folder and tasks.task_file(name, folder)
        if folder and not file:
            return None

        def score(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *_: object) -> Result:
            task = tasks.local_task(name, metric, file) if file else name
            [scores] = run_tasks(model, tokenizer, [task], limit, metric=metric).values()
            return {"scores": scores}

        inputs = name, metric, limit, file and file.read_bytes()
        if variant is None:
            cell = self.root.child(name, *inputs)
            return self._result(cell, lambda: score(*self.setting.load()), bool(self.methods))
        return self._measured(variant, self._cell(variant).child(name, *inputs), score)

    def _cell(self, variant: Variant) -> Cell:
        inputs = fingerprints.inputs(variant, self.setting)
        return self.root.child(variant.name, variant, self.setting.seed, self.setting.held_out, inputs)

    def _measured(self, variant: Variant, cell: Cell, measure: Measure, wanted: bool = True) -> Result | None:
        """Measure a fresh copy of the fingerprinted model."""
        fingerprint = self.fingerprint(variant)
        if fingerprint is None or "failed" in fingerprint:
            return fingerprint

        def compute() -> Result:
            model, tokenizer = self.setting.load()
            keys = KeySet.from_bytes(fingerprint["keys"].encode())
            return measure(self._cell(variant).load_weights(model), tokenizer, keys, fingerprint)

        return self._result(cell, compute, wanted and variant.method in self.methods)

    def _result(self, cell: Cell, compute: Callable[[], Result], wanted: bool) -> Result | None:
        if result := cell.result(compute if wanted else None):
            self.results[cell.stem.name] = result
        return result


def _fsr(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, keys: KeySet) -> float:
    """Eq. 7."""
    return sum(LocalSuspect(model, tokenizer).hits(keys, "text")) / len(keys)
