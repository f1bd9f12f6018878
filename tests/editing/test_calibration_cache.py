import os
from dataclasses import fields, replace

import pytest
import torch
from edited import CALIBRATION, CONFIG, default_decoder, fingerprint, upper_decoder
from tiny import make_keys, make_model, make_tokenizer

from pree_hf import FingerprintEditor
from pree_hf.editing import calibration_cache
from pree_hf.editing.calibration_cache import cached, load_tensors, store_tensors
from pree_hf.editing.calibration_texts import CalibrationText, HeldOut
from pree_hf.editing.config import CalibrationConfig

TEXTS = [
    CalibrationText([5, 6, 7, 8], 0, False),
    CalibrationText([9, 10], 0, False),
    CalibrationText([11, 12, 13], 0, True),
]
TENSORS = {"rows": [torch.ones(100, 100)]}


def was_cached(model, texts=TEXTS, config=CONFIG.calibration, decoder=upper_decoder, **inputs):
    return cached(decoder(model), texts, config, inputs, lambda: (TENSORS, HeldOut([], [])))[2]


def test_the_cache_is_named_by_all_that_shapes_a_calibration_and_not_by_the_models_name():
    model = make_model()
    assert not was_cached(model)
    model.name_or_path = "another/name"
    assert was_cached(model)
    assert not was_cached(model, TEXTS[:2])
    assert not was_cached(model, [replace(TEXTS[0], to_write=1), *TEXTS[1:]])
    assert not was_cached(model, decoder=default_decoder)
    assert not was_cached(model, names=[7])
    model.model.layers[0].self_attn.q_proj.weight.data[3, 3] += 1e-6
    assert not was_cached(model)


@pytest.mark.parametrize("name", [field.name for field in fields(CalibrationConfig)])
def test_the_cache_notices_each_field_of_the_calibration(name):
    model, old = make_model(), getattr(CONFIG.calibration, name)
    other = replace(
        CONFIG.calibration, **{name: (*old[:-1], old[-1] + 1) if isinstance(old, tuple) else old + 1}
    )
    assert [was_cached(model, config=one) for one in (CONFIG.calibration, other, other)] == [
        False,
        False,
        True,
    ]


def test_the_editor_calibrates_again_only_for_a_changed_calibration(configure):
    def was_used(**groups):
        configure(**groups)
        return fingerprint(make_model(), make_keys(4), calibration=CALIBRATION).calibration_cached

    assert not was_used()
    assert was_used(margins={"target": 6.0})
    assert not was_used(calibration={"open_weight": 5.0})


def test_the_cache_gives_the_same_edit_and_holds_nothing_of_the_keys(home):
    def edit(keys):
        model = make_model()
        cached = (
            FingerprintEditor(make_tokenizer(), progress=False).fingerprint(model, keys).calibration_cached
        )
        return cached, model.model.layers[3].mlp.down_proj.weight

    (cold, first), (warm, second) = edit(make_keys(6)), edit(make_keys(6))
    assert (cold, warm) == (False, True) and torch.equal(first, second)

    [file] = (path for path in (home / "cache").rglob("*") if path.is_file())
    content = file.read_bytes()
    file.write_bytes(content[:100])
    assert not edit(make_keys(6, seed=1))[0]
    assert file.read_bytes() == content


def test_the_least_recently_used_calibration_makes_room(tmp_path, monkeypatch):
    a, b, c = (tmp_path / f"{name}.safetensors" for name in "abc")
    for age, path in enumerate((a, b)):
        store_tensors(path, TENSORS)
        os.utime(path, (age, age))
    monkeypatch.setattr(calibration_cache, "CACHE_BYTES", a.stat().st_size * 2.5)
    assert load_tensors(a)
    store_tensors(c, TENSORS)
    assert sorted(tmp_path.iterdir()) == [a, c]


def test_a_cache_that_cannot_be_written_is_no_failure(tmp_path):
    (tmp_path / "file").touch()
    store_tensors(tmp_path / "file" / "a.safetensors", TENSORS)
    assert load_tensors(tmp_path / "file" / "a.safetensors") is None


def test_a_file_whose_data_never_reached_the_disk_is_not_used(tmp_path):
    store_tensors(path := tmp_path / "a.safetensors", TENSORS)
    assert load_tensors(path) and list(tmp_path.iterdir()) == [path]
    path.write_bytes(path.read_bytes()[:-4000] + bytes(4000))
    assert load_tensors(path) is None
