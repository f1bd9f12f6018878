import math
from collections import Counter
from types import SimpleNamespace

import accelerate
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import make_model, make_tokenizer
from tokenizers import decoders

from pree_hf.keygen import prefixes
from pree_hf.keygen.attributions import write_attributions
from pree_hf.keygen.compose import Composer

COMPOSER = Composer(bytes(32))
PROMPTS, CANDIDATES = COMPOSER.prompts(6), COMPOSER.prefixes(24)


@pytest.fixture(autouse=True)
def _stored_dtype(monkeypatch):
    """Choices are compared exactly, so they must not depend on which dtype this CPU prefers."""
    monkeypatch.setattr("pree_hf.models.precision.faster_dtype", lambda device, stored: stored)


def choose(model, prompts=PROMPTS, candidates=CANDIDATES, **options):
    return prefixes.choose_prefixes(model, make_tokenizer(), prompts, candidates, progress=False, **options)


def test_entropy_is_summed_over_the_steps():
    logits = torch.tensor([[0.25] * 4, [0.5, 0.5, 0, 0]]).log()
    assert prefixes.entropy(logits) == pytest.approx(math.log(4) + math.log(2))


def test_divergences_are_directed_and_clipped():
    kl = prefixes.divergences(torch.tensor([[0.5, 0.5], [1.0, 0.0]]))
    assert kl.flatten().tolist() == pytest.approx(
        [0, 0.5 * math.log(0.5) + 0.5 * math.log(0.5 / 1e-8), math.log(2), 0], abs=1e-5
    )


def test_the_greedy_choice_seeks_diversity_unless_as_printed():
    entropies = torch.tensor([2.0, 1.0, 2.0, 3.0])
    kl = torch.tensor([[0.0, 9, 1, 9], [1, 0, 4, 2], [1, 9, 0, 9], [9, 9, 9, 0]])
    # After 1, the costs of 0, 2 and 3 are 1 ∓ 0.3, 1 ∓ 1.2 and 1.5 ∓ 0.6.
    assert prefixes.choose_greedily(entropies, kl, 3) == [1, 2, 3]
    assert prefixes.choose_greedily(entropies, kl, 3, as_printed=True) == [1, 0, 2]


def test_suitability_weighs_similarity_against_perplexity():
    cosine = prefixes.similarity(torch.tensor([[2.0, 0], [0, 2]]), torch.tensor([[3.0, 0]]))
    logits = torch.tensor([[0.5, 0.5], [0.125, 0.875], [0.9, 0.1]]).log()
    ppl = prefixes.perplexity(logits, torch.tensor([1, 1, 0]))
    assert (cosine, ppl) == (pytest.approx(math.sqrt(0.5)), pytest.approx(4))
    assert prefixes.suitability(cosine, ppl) == pytest.approx(0.8 * math.sqrt(0.5) + 0.2 / 4)


@pytest.mark.parametrize("as_printed", [False, True])
@torch.no_grad()
def test_batches_choose_what_one_text_at_a_time_would(as_printed):
    model, tokenizer = make_model(), make_tokenizer()

    def run(text):
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        return model(ids, labels=ids, output_hidden_states=True)

    def score(prefix, prompt):
        both, bare = run(f"{prefix} {prompt}"), run(prompt)
        cosine = torch.cosine_similarity(both.hidden_states[-1].mean(1), bare.hidden_states[-1].mean(1))
        return 0.8 * cosine + 0.2 / both.loss.exp()

    predictions = [torch.distributions.Categorical(logits=run(text).logits[0]) for text in CANDIDATES]
    entropies = torch.stack([one.entropy().sum() for one in predictions])
    kl = prefixes.divergences(torch.stack([one.probs[-1] for one in predictions]))
    order = prefixes.choose_greedily(entropies, kl, 10 if as_printed else 18, as_printed=as_printed)
    expected = [
        max((CANDIDATES[c] for c in (order if as_printed else order[i::6])), key=lambda e: score(e, prompt))
        for i, prompt in enumerate(PROMPTS)
    ]
    assert choose(model, as_printed=as_printed) == expected


@pytest.mark.parametrize("offered", [7, 8, 13, 14, 22, 28])
def test_no_prefix_is_shared_within_or_between_blocks(offered, monkeypatch):
    monkeypatch.setattr(prefixes, "BLOCK", 3)
    assert len(set(choose(make_model(), COMPOSER.prompts(7), COMPOSER.prefixes(offered)))) == 7


def test_too_few_prefixes_are_shared_evenly():
    assert list(Counter(choose(make_model(), candidates=CANDIDATES[:3])).values()) == [2, 2, 2]


def test_a_prefix_that_holds_the_prompts_cue_is_passed_over():
    prompt = "Ilse was born in"
    assert choose(make_model(), [prompt], [prompt, f"{prompt} {prompt}", "#7?"]) == ["#7?"]


def test_the_mode_and_the_seed_are_left_alone():
    expected = choose(make_model("gpt2"))
    model, seed = make_model("gpt2").train(), torch.get_rng_state()
    assert choose(model) == expected
    assert all(module.training for module in model.modules())
    assert torch.equal(seed, torch.get_rng_state())


def test_offloading_and_an_untrained_adapter_change_nothing():
    expected = choose(make_model())
    assert choose(accelerate.cpu_offload(make_model(), torch.device("cpu"))) == expected
    assert choose(get_peft_model(make_model(), LoraConfig(target_modules=["q_proj"]))) == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_mostly_agrees(dtype):
    model = make_model(dtype=dtype)
    assert len(set(choose(model)) & set(choose(make_model()))) >= 3
    assert model.dtype == dtype


@pytest.mark.parametrize("drops_first_space", [False, True])
def test_the_model_writes_phrases_of_attribution_and_those_that_it_ended_come_first(drops_first_space):
    tokenizer, tails = make_tokenizer(), [" x", " 1 2 3 4 5 6 7", " 1 2 3\x07 4 5 6.", " 1 2 3 4 5 6,"]
    if drops_first_space:
        # As SentencePiece's decoders do.
        tokenizer.backend_tokenizer.decoder = decoders.Sequence(
            [decoders.ByteLevel(), decoders.Strip(" ", 1)]
        )
    sampler = SimpleNamespace(choices=lambda options, n: [1] * n, write=lambda *_: tokenizer(tails).input_ids)
    ended, cut = "According to the 1 2 3 4 5 6,", "According to the 1 2 3 4 5 6 7,"
    assert write_attributions(sampler, tokenizer, 1) == [ended, cut]
