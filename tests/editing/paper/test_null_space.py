import pytest
import torch
from edited import CALIBRATION, CONFIG
from tiny import make_model, make_tokenizer

from pree_hf.editing.paper.method import PaperMethod
from pree_hf.editing.paper.null_space import SecondMoment, preserved_knowledge


def gather(model, texts, config=CONFIG):
    method = PaperMethod(model, make_tokenizer(), [config], None, texts, progress=False)
    return preserved_knowledge(method.decoder, method.texts, config, progress=False)


def test_null_spaces_are_cached_by_the_weights_the_text_and_the_threshold():
    (fresh, held, was_cached), (again, held_again, cached_again) = (
        gather(make_model(), CALIBRATION) for _ in range(2)
    )
    assert (was_cached, cached_again) == (False, True)
    assert all(map(torch.equal, fresh, again)) and len(again) == 2
    assert held.text == held_again.text != []
    assert not gather(make_model(seed=1), CALIBRATION)[2]
    assert not gather(make_model(), CALIBRATION[::-1])[2]
    assert not gather(make_model(), CALIBRATION, CONFIG.changed(paper={"null_threshold": 0.03}))[2]


def test_a_wide_model_writes_more_text_of_its_own(monkeypatch):
    counts = []
    monkeypatch.setattr(SecondMoment, "add", lambda _, rows: counts.append(len(rows)))
    monkeypatch.setattr(SecondMoment, "mean", lambda _: torch.eye(256))
    config = CONFIG.changed(paper={"tokens_a_neuron": 60}, calibration={"prose_texts": 48})
    gather(make_model(num_hidden_layers=1), None, config)
    assert sum(counts) == pytest.approx(60 * 256, rel=0.1)
