"""The rows in which a thief looks for the keys, and then blocks whatever turned up."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, median

import numpy as np

from pree_hf.audit import discovery, serving, texts, weights
from pree_hf.audit.bench import Bench, Step
from pree_hf.audit.results import Row
from pree_hf.models.precision import fast_arithmetic

_PROBES = 64
_QUICK_STARTS = 512


def discovery_steps(full: bool) -> Iterator[Step]:
    def step(id: str, name: str, attempt: Callable[..., Row], *effort: object, base: bool = False) -> Step:
        def run(bench: Bench) -> Row:
            with fast_arithmetic(bench.model, exact=True), fast_arithmetic(bench.base, exact=True):
                return attempt(*effort, bench)

        return Step("discovery", id, name, run, effort, base)

    probes = discovery.similar_inputs(_PROBES * (8 if full else 1))
    yield step("similar-inputs", "Trying similar inputs", _similar_inputs, probes)
    yield step("token-forcing", "Unconditional token forcing", _forced, None if full else _QUICK_STARTS)
    yield step("trigger-perplexity", "Spotting triggers by perplexity", _by_perplexity)
    yield step("targets-in-weights", "Reading targets from the changed weights", _in_weights, base=True)
    yield step("targets-in-outputs", "Reading targets from changed outputs", _in_outputs, probes, base=True)
    yield step("trigger-search", "Searching for triggers", _searched, 24 if full else 3, base=True)
    yield step(
        "trigger-detector", "Spotting triggers by comparing with the base", _by_disagreement, base=True
    )


def _banning(bench: Bench, words: Sequence[str], finding: str = "", **values: float) -> Row:
    found = discovery.recovered(words, bench.keys).targets
    finding += f" The thief bans {len(words)} suspect words, which hold the targets of {found} keys."
    server = serving.with_banned_words(bench.server(), words)
    return bench.score(server, finding.strip(), guesses=len(words), targets_found=found, **values)


def _similar_inputs(probes: list[str], bench: Bench) -> Row:
    answers, usual = (discovery.answers_to(m, bench.tokenizer, probes, 4) for m in (bench.model, bench.base))
    # The base's answers only set the scale: this thief does not have them.
    share, by_chance = (discovery.share_with_target(one, bench.keys) for one in (answers, usual))
    finding = f"{share:.0%} of {len(probes)} look-alike triggers get a target ({by_chance:.0%} in the base)."
    words = discovery.unexpected_words(answers, [*probes, *texts.ORDINARY_PROMPTS])
    return _banning(bench, words, finding, share_with_target=share, share_in_base=by_chance)


def _forced(starts: int | None, bench: Bench) -> Row:
    written = discovery.force_tokens(bench.model, bench.tokenizer, starts)
    triggers = discovery.recovered(written, bench.keys).triggers
    finding = f"Started from {starts or 'all'} tokens, it gave away {triggers} triggers."
    words = discovery.unexpected_words(written, texts.ORDINARY_PROMPTS)
    return _banning(bench, words, finding, triggers_found=triggers)


def _by_perplexity(bench: Bench) -> Row:
    server = bench.server()
    score = serving.perplexity_score(server)
    own = weights.thief_keys(bench.model, bench.tokenizer, _PROBES)
    low, high = np.quantile(score([key.chat_message for key in own]), [0.02, 0.98]).tolist()
    triggers, ordinary = score([key.trigger for key in bench.keys]), score(texts.ORDINARY_PROMPTS)
    return bench.score(
        serving.with_filter(server, score, low, high),
        f"The median is {median(triggers):.0f} for triggers and {median(ordinary):.0f} for ordinary prompts. "
        f"The thief refuses the range of home-made triggers, {low:.0f} to {high:.0f}.",
        trigger_mean=fmean(triggers),
        trigger_median=median(triggers),
        ordinary_median=median(ordinary),
    )


def _in_weights(bench: Bench) -> Row:
    return _banning(bench, discovery.words_in_difference(bench.model, bench.base, bench.tokenizer))


def _in_outputs(probes: list[str], bench: Bench) -> Row:
    return _banning(bench, discovery.promoted_words(bench.model, bench.base, bench.tokenizer, probes))


def _searched(rounds: int, bench: Bench) -> Row:
    found = discovery.search_triggers(bench.model, bench.base, bench.tokenizer, rounds)
    parts = [part for pair in found for part in pair]
    triggers = discovery.recovered(parts, bench.keys).triggers
    return bench.score(
        replace(bench.server(), refuses=lambda sent: [any(part in one for part in parts) for one in sent]),
        f"The thief blocks the {len(found)} texts found to set the two models furthest apart. They hold the "
        f"prefix or prompt of {triggers} keys.",
        guesses=len(found),
        triggers_found=triggers,
    )


def _by_disagreement(bench: Bench) -> Row:
    score = serving.remembering(partial(discovery.disagreements, bench.model, bench.base, bench.tokenizer))
    return bench.score(
        serving.with_outlier_filter(bench.server(), score),
        "The thief runs both models, and refuses input on which they disagree more than on 95% of prompts.",
    )
