import copy
import json

import numpy as np
import pytest
import torch
import yaml
from tiny import make_model

from pree_hf.audit import harm, texts
from pree_hf.audit.harm import mean_of_tasks
from pree_hf.audit.results import Row
from pree_hf.errors import InputError
from pree_hf.models.precision import in_float32

TEXTS = [texts.ScoredText([5, 6], [7, 8, 9]), texts.ScoredText([3], list(range(20, 40)))]


@torch.no_grad()
def test_the_harm_score_is_the_mean_over_scored_tokens(model, base):
    before, after = (
        torch.cat([one(torch.tensor([a + b])).logits[0, len(a) - 1 : -1] for a, b in TEXTS]).log_softmax(-1)
        for one in (base, model)
    )
    labels = torch.tensor([token for _, scored in TEXTS for token in scored])
    kl = torch.nn.functional.kl_div(after, before, log_target=True, reduction="batchmean")
    expected = [kl, *(torch.nn.functional.nll_loss(one, labels).exp() for one in (before, after))]
    assert harm.harm_score(model, base, TEXTS) == pytest.approx(list(map(float, expected)), rel=1e-3)
    assert harm.harm_score(base, base, TEXTS).kl == 0


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_float32_is_borrowed_and_given_back(family):
    narrow, ids = make_model(family, torch.bfloat16), torch.arange(30)[None]
    with in_float32(narrow):
        logits = narrow(ids).logits
    assert {weight.dtype for weight in narrow.parameters()} == {torch.bfloat16}
    assert torch.allclose(logits, narrow.float()(ids).logits, atol=1e-5)


def test_changed_answers_are_counted(model, base, tokenizer, keys):
    triggers = [key.trigger for key in keys]
    assert harm.unchanged(base, base, tokenizer, triggers) == len(keys)
    assert harm.unchanged(model, base, tokenizer, triggers) == 0


def test_weight_change(base):
    model, head = copy.deepcopy(base), base.lm_head.weight.data
    model.lm_head.weight.data *= 1.5
    whole = torch.nn.utils.parameters_to_vector(base.parameters()).detach()
    expected = (head.numel() / len(whole), 1, float(0.5 * head.norm() / whole.norm()), 0.5)
    assert harm.weight_change(model, base) == pytest.approx(expected, rel=1e-3)


def test_hidden_states_do_not_depend_on_the_batch_and_their_plane_keeps_distances(base, tokenizer):
    some = ["the Work", "any Contribution under this License", "of"]
    states = harm.hidden_states(base, tokenizer, some)
    alone = base.model(torch.tensor([tokenizer(some[0]).input_ids])).last_hidden_state[0, -1]
    assert torch.allclose(states[0], alone, atol=1e-4)
    first, rest = harm.principal_plane(states[:1], states[1:])
    assert torch.allclose(torch.pdist(torch.tensor(first + rest)), torch.pdist(states), atol=1e-3)


def test_scored_texts_spell_their_texts_and_none_is_tuned_on(tokenizer):
    whole = [tokenizer.decode(a + b) for a, b in texts.scored_texts(tokenizer, texts.PROSE + texts.CODE)]
    assert whole == texts.PROSE + texts.CODE
    assert not dict(texts.EXAMPLES).keys() & {*dict(texts.CHATS), *texts.ORDINARY_PROMPTS}


def test_lm_eval_scores_each_question(model, base, tokenizer, keys, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    questions = [{"ask": key.trigger, "choices": ["the", "of", key.target], "gold": 2} for key in keys]
    (tmp_path / "questions.json").write_text(json.dumps(questions))
    task = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.json")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "ask",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    }
    (path := tmp_path / "own.yaml").write_text(yaml.safe_dump(task))
    before, after = (harm.run_tasks(one, tokenizer, [str(path)], limit=10)["own"] for one in (base, model))
    assert after == [1] * 10 and harm.compare(before, after).low > 0
    with pytest.raises(InputError, match="cannot load the task"):
        harm.run_tasks(base, tokenizer, [{}])


def test_the_paired_interval_covers_the_true_change():
    # Of 200 questions, 3% are lost and 1% won.
    draws = np.random.default_rng(0).choice(4, (400, 200), p=[0.46, 0.01, 0.03, 0.5])
    found = [harm.compare((draw // 2).tolist(), (draw % 2).tolist()) for draw in draws]
    assert 0.92 < np.mean([one.low <= -0.02 <= one.high for one in found]) < 0.99
    assert np.mean([one.high - one.low for one in found]) < 0.07  # unpaired, it would be 0.2


def test_tasks_are_averaged_with_a_narrower_interval():
    one = {"questions": 100, "before": 0.5, "after": 0.52, "low": -0.02, "high": 0.06}
    rows = [Row(id=f"task:{name}", values=one) for name in "abcd"] + [Row(id="task:e", skipped="No data.")]
    expected = {"questions": 400, "before": 0.5, "after": 0.52, "low": 0, "high": 0.04, "change": 0.02}
    assert mean_of_tasks(rows).values == pytest.approx(expected)
    assert "--full" in mean_of_tasks([]).skipped
