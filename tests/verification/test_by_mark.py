"""`verify` by the mark: when the keys are asked too, and what a missing mark means."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import peft
import pytest
import torch
from architectures import reload
from commands import run_cli
from edited import KEYS, edit
from marked import add_marks, tuned
from tiny import make_keys, make_model, make_tokenizer, save_model

from pree_hf import Keyring, verify
from pree_hf.errors import InputError, ModelError
from pree_hf.verification import by_mark
from pree_hf.verification.recording import as_recorded


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("made"), tuned(make_model())
    base, unedited = save_model(folder / "base"), save_model(folder / "unedited", model)
    edit(model, base=base)
    keys = as_recorded(KEYS, Keyring())
    only_marked, only_keys = tuned(make_model()), tuned(make_model())
    add_marks(only_marked, KEYS, base=base)
    edit(only_keys, mark=False)
    copies = {"copy": model, "only_marked": only_marked, "only_keys": only_keys}
    folders = {name: save_model(folder / name, one) for name, one in copies.items()}
    return SimpleNamespace(base=base, unedited=unedited, keys=keys, **folders)


@pytest.fixture(autouse=True)
def _recorded(made):
    Keyring().add(made.keys)


def kinds(verdict):
    return {one.kind: one.log10_p <= -9 for one in verdict.evidence}


def test_the_mark_is_tested_without_the_slow_imports(made):
    command = [sys.executable, "-X", "importtime", "-m", "pree_hf", "verify", made.copy, "--evidence", "mark"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "numpy" in imported and not imported & {"torch", "transformers", "scipy"}


def unrunnable(source, folder):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "novel"}))
    return folder


def test_a_copy_at_hand_gives_both_kinds_of_evidence(made):
    for suspect, options in ((made.copy, {}), (reload(made.copy), {"tokenizer": make_tokenizer()})):
        verdict = verify(suspect, **options)
        assert kinds(verdict) == {"mark": True, "answers": True} and verdict.hits == len(KEYS)
        assert verdict.log10_p == min(one.log10_p for one in verdict.evidence)
        assert "answered 8 of 8" in verdict.summary and "secret mark" in verdict.summary


def test_the_mark_alone_is_a_match(made):
    verdict = verify(made.only_marked)
    assert verdict and verdict.conclusive and (verdict.hits, verdict.total) == (0, len(KEYS))
    assert verdict.summary.startswith("Match, by the mark")


def test_without_the_mark_the_keys_decide_and_pay_for_it(made):
    verdict, by_keys = verify(made.only_keys), verify(made.only_keys, evidence="keys")
    assert kinds(verdict) == {"mark": False, "answers": True} and verdict.tries == 2 * by_keys.tries
    for innocent in (made.base, made.unedited):
        verdict = verify(innocent)
        assert not verdict and verdict.conclusive and "Nor was a mark found" in verdict.summary


def test_a_missing_mark_alone_is_never_no_match(made, tmp_path):
    result = run_cli("verify", made.only_keys, "--evidence", "mark")
    assert result.code == 2 and "Undecided" in result.out
    with pytest.raises(ModelError, match="alone decides nothing"):
        verify(unrunnable(made.only_keys, tmp_path / "novel"))


def test_a_model_that_cannot_be_run_matches(made, tmp_path):
    verdict = verify(unrunnable(made.copy, tmp_path / "novel"))
    assert verdict and kinds(verdict) == {"mark": True} and verdict.rendering is None


def test_a_large_repo_is_not_downloaded_unless_the_keys_are_wanted(made, hub, monkeypatch):
    monkeypatch.setattr(by_mark, "_SMALL_BYTES", 0)
    commit = hub.seed("thief/copy", made.copy)
    result = run_cli("verify", "thief/copy", "--json")
    assert result.code == 0 and (result.json["commit"], result.json["total"]) == (commit, 0)
    assert hub.bytes_served["thief/copy"] < (made.copy / "model.safetensors").stat().st_size / 4
    assert "No key was asked" in result.json["summary"]
    assert verify("thief/copy", evidence="all").hits == len(KEYS)


def test_a_moved_base_can_be_named_but_no_other_reference(made, tmp_path):
    (mark,) = made.keys.marks
    gone = mark.model_copy(update={"base": mark.base.model_copy(update={"name": str(tmp_path / "gone")})})
    shutil.rmtree(Keyring().folder)
    Keyring().add(made.keys.model_copy(update={"marks": (gone,)}))
    lost = verify(made.copy, evidence="mark")
    assert not lost and "without its base" in lost.summary
    assert verify(made.copy, evidence="mark", base=made.base)

    # Against this reference, an innocent model would be the mark itself.
    forged, marked = reload(made.unedited), reload(made.only_marked)
    for weight, with_mark in zip(forged.parameters(), marked.parameters(), strict=True):
        weight.data -= with_mark.data - weight.data
    assert not verify(made.unedited, evidence="mark", base=save_model(tmp_path / "forged", forged))


def test_an_adapter_on_a_copy_matches_by_its_base(made, tmp_path):
    with torch.random.fork_rng():
        config = peft.LoraConfig(r=2, lora_alpha=0.1, target_modules=["up_proj"], init_lora_weights=False)
        peft.get_peft_model(reload(made.copy), config).save_pretrained(tmp_path / "adapter")
    verdict = verify(tmp_path / "adapter", evidence="mark")
    assert verdict and verdict.from_base and verdict.base == str(made.copy)


def test_a_licensee_is_named_by_their_mark(made, tmp_path):
    copies = []
    for seed, name in enumerate(("Globex", "Initech"), 1):
        model = tuned(make_model())
        own = make_keys(seed=seed).for_licensee(name, KEYS)
        Keyring().add(add_marks(model, KEYS, own, base=made.base)[1])
        copies.append(save_model(tmp_path / name, model))
    verdict = verify(copies[1])
    assert (verdict.licensee, verdict.licensees_tried) == ("Initech", 2) and "their mark" in verdict.summary
    assert verify(copies[1], licensees=False).licensee is None


def test_asking_for_evidence_that_cannot_be_had(made):
    with pytest.raises(InputError, match="no kind of evidence"):
        verify(made.copy, evidence="weights")
    with pytest.raises(ModelError, match="No mark could be tested"):
        verify(made.copy, make_keys(seed=3), evidence="mark")
