import os

import pytest
import torch
from tiny import CHATML, make_keys, make_model, make_tokenizer

from pree_hf import FingerprintEditor
from pree_hf.editing import calibration_cache
from pree_hf.editing.calibration import (
    Passage,
    calibrate,
    lookalike_passages,
    name_tokens,
    plan_passages,
    write_passages,
)
from pree_hf.editing.calibration_cache import cache_path, load_calibration, store_calibration
from pree_hf.editing.covariance import MomentSum
from pree_hf.models.layers import find_decoder

NO_NAMES = torch.zeros(0, dtype=torch.long)
PASSAGES = [Passage([5, 6, 7, 8], 0, False), Passage([9, 10], 0, False), Passage([11, 12, 13], 0, True)]


def test_the_moment_has_every_position_but_no_padding_and_nothing_held_out(monkeypatch):
    monkeypatch.setattr(MomentSum, "inverse", lambda total, *_, **__: total._sum / total._count)
    decoder = find_decoder(make_model())
    rows = []
    with decoder.projections[0].module.register_forward_hook(lambda m, i, o: rows.append(i[0][0].detach())):
        for passage in PASSAGES[:2]:
            decoder.model(torch.tensor([passage.tokens]))
    rows = torch.cat(rows)
    calibration = calibrate(decoder, PASSAGES, NO_NAMES, progress=False)
    torch.testing.assert_close(calibration.activations[0], rows.T @ rows / 6, atol=0.02, rtol=0.02)
    assert calibration.held_out_text == [[11, 12, 13]]


def test_the_model_writes_more_names_except_where_harm_is_measured():
    decoder, tokenizer = find_decoder(make_model()), make_tokenizer()
    names = name_tokens(tokenizer)
    assert {tokenizer.decode([token])[:2].istitle() for token in names} == {True}
    passages = [Passage([5], 20, held_out=index % 2 == 1) for index in range(80)]
    written = torch.tensor(
        write_passages(
            decoder,
            passages,
            [MomentSum(256, decoder.device)] * 3,
            torch.Generator().manual_seed(0),
            int,
            names,
        )
    )
    used, held_out = (torch.isin(written[start::2, 1:], names).float().mean() for start in (0, 1))
    assert held_out == pytest.approx(len(names) / len(tokenizer), abs=0.07) and used > 1.5 * held_out


def test_lookalikes_are_left_out_where_they_do_not_fit():
    roomy, cramped = (find_decoder(make_model(max_position_embeddings=size)) for size in (512, 16))
    assert lookalike_passages(roomy, make_tokenizer()) and not lookalike_passages(cramped, make_tokenizer())


def test_a_chat_model_is_calibrated_on_chats_too():
    decoder, tokenizer = find_decoder(make_model()), make_tokenizer(CHATML)
    calibration = calibrate(decoder, plan_passages(decoder, tokenizer, None), NO_NAMES, progress=False)
    assert calibration.held_out_text
    assert {"<|im_start|>assistant\n" in tokenizer.decode(chat) for chat in calibration.held_out_chat} == {
        True
    }


def test_the_cache_is_named_by_weights_and_text_alone():
    model = make_model()
    path = cache_path(find_decoder(model), PASSAGES)
    model.name_or_path = "another/name"
    assert cache_path(find_decoder(model), PASSAGES) == path
    assert cache_path(find_decoder(model), PASSAGES[:2]) != path
    model.model.layers[0].self_attn.q_proj.weight.data[3, 3] += 1e-6
    assert cache_path(find_decoder(model), PASSAGES) != path


def test_the_cache_gives_the_same_edit_and_holds_nothing_of_the_keys(home):
    def edit(keys):
        model = make_model()
        cached = (
            FingerprintEditor(make_tokenizer(), progress=False).fingerprint(model, keys).calibration_cached
        )
        return cached, model.model.layers[3].mlp.down_proj.weight

    (cold, first), (warm, second) = edit(make_keys(6)), edit(make_keys(6))
    assert (cold, warm) == (False, True) and torch.equal(first, second)

    [file] = (path for path in home.rglob("*") if path.is_file())
    content = file.read_bytes()
    file.write_bytes(content[:100])
    assert not edit(make_keys(6, seed=1))[0]
    assert file.read_bytes() == content


@pytest.fixture
def calibration():
    return calibrate(find_decoder(make_model()), PASSAGES, NO_NAMES, progress=False)


def test_the_least_recently_used_calibration_makes_room(calibration, tmp_path, monkeypatch):
    a, b, c = (tmp_path / f"{name}.safetensors" for name in "abc")
    for age, path in enumerate((a, b)):
        store_calibration(path, calibration)
        os.utime(path, (age, age))
    monkeypatch.setattr(calibration_cache, "CACHE_BYTES", a.stat().st_size * 2.5)
    assert load_calibration(a)
    store_calibration(c, calibration)
    assert sorted(tmp_path.iterdir()) == [a, c]


def test_a_cache_that_cannot_be_written_is_no_failure(calibration, tmp_path):
    (tmp_path / "file").touch()
    store_calibration(tmp_path / "file" / "a.safetensors", calibration)
    assert load_calibration(tmp_path / "file" / "a.safetensors") is None
