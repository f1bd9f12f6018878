import copy
import shutil
from types import SimpleNamespace

import pytest
import torch
from commands import run_cli
from edited import CALIBRATION, contents
from marked import add_marks, tuned
from tiny import make_keys, make_model, save_model

from pree_hf import FingerprintEditor, Keyring, verify
from pree_hf.audit import audit, bench, mark_attacks, texts, weights
from pree_hf.audit.mark import CarriedMark
from pree_hf.audit.report import render_page
from pree_hf.audit.results import Row
from pree_hf.errors import InputError, ModelError, PreeWarning
from pree_hf.keyring.store import Ledger
from pree_hf.keys.keyset import KeySet
from pree_hf.marks.base import Bases
from pree_hf.models.digest import identify_weights
from pree_hf.tensors.memory import weights_of
from pree_hf.verification.candidates import Candidate
from pree_hf.verification.judging import judge
from pree_hf.verification.recording import as_recorded
from pree_hf.verification.verdict import Finding


@pytest.fixture(autouse=True)
def _few_texts(monkeypatch):
    for name in ("PROSE", "CODE", "CHATS", "FACTS"):
        monkeypatch.setattr(texts, name, getattr(texts, name)[:2])


@pytest.fixture(scope="module")
def owned(tmp_path_factory, tokenizer, _session_home):
    """A fine-tune of `public` in bfloat16, with keys and a mark. Like a LoRA, it leaves the embeddings."""
    root, public = tmp_path_factory.mktemp("marked"), make_model(dtype=torch.bfloat16)
    model, keys = tuned(public, by=0.005), make_keys(12, seed=3, public_key=None)
    model.model.embed_tokens.load_state_dict(public.model.embed_tokens.state_dict())
    save_model(root / "unedited", model)
    base = save_model(root / "public", public)
    FingerprintEditor(tokenizer, calibration=CALIBRATION, base=base, progress=False).fingerprint(model, keys)
    as_recorded(keys, Keyring()).save(root / "keys.json")
    return SimpleNamespace(
        model=model,
        public=public,
        keys=KeySet.load(root / "keys.json"),
        folder=save_model(root / "model", model),
        unedited=root / "unedited",
        base=base,
    )


def run(owned, only, **options):
    return audit(owned.folder, **{"keys": owned.keys, "unedited": owned.unedited, "only": only} | options)


def test_the_mark_is_found_in_a_rotated_stream(owned):
    assert [row.mark for row in run(owned, "permute-stream,rotate,restore-rotate").rows] == ["match"] * 3


def test_of_many_releases_only_the_one_whose_mark_it_carries_is_asked(owned, monkeypatch):
    others, asked = [make_keys(12, seed) for seed in (4, 5)], set()
    for keys in (owned.keys, *add_marks(copy.deepcopy(owned.public), *others)):
        Keyring().add(keys)
    monkeypatch.setattr(
        bench, "judge", lambda one, sets, *rest: asked.update(k.id for k in sets) or judge(one, sets, *rest)
    )
    assert {run(owned, "8bit", keys=None).key_set} == asked == {owned.keys.id}


def test_each_row_tells_the_mark_from_the_keys(owned, monkeypatch):
    monkeypatch.setattr("pree_hf.marks.sampling.alike_embeddings", lambda *_: None)
    result = run(owned, "8bit,restore-1.0,rotate,restore-rotate,perplexity-filter")
    assert [(row.mark, row.keys_match, row.verdict) for row in result.rows] == [
        ("match", True, "match"),
        ("match", False, "match"),
        ("no match", True, "match"),
        ("no match", False, "no match"),
        ("not applicable", True, "match"),
    ]
    assert [row.matched_by for row in result.rows[:3]] == [["mark", "answers"], ["mark"], ["answers"]]
    # The mark changes all four layers, and the keys three.
    assert result.row("restore-1.0").finding.startswith("The top 3 of 3,")
    assert result.survival[0] == "4 of 5 attacks"
    assert "After 1, only the mark matched" in result.survival[1] and "alone survive 3" in result.survival[1]
    page = render_page(result)
    assert all(text in page for text in ("by the mark alone", ">not applicable</td>", "against its base"))
    assert str(owned.base.parent) not in page + result.model_dump_json()


def test_a_row_is_what_verify_says_of_the_saved_copy(owned, tmp_path):
    row = run(owned, "merge-base-0.5").rows[0]
    saved = save_model(tmp_path, weights.merge(copy.deepcopy(owned.model), owned.public, 0.5))
    verdict = verify(saved, owned.keys)
    assert verdict.matches_by("mark")
    assert (row.evidence, row.log10_p, row.hits) == (verdict.evidence, verdict.log10_p, verdict.hits)


def test_the_command_takes_the_marks_base_and_shows_the_mark(owned, tmp_path):
    Keyring().add(owned.keys)
    options = [
        "audit",
        owned.folder,
        "--only",
        "merge-base-0.5,top-p,average-licensees",
        "-o",
        tmp_path / "a.html",
    ]
    found = run_cli(*options, "--json").json
    assert (found["base"], found["unedited"], found["mark"]) == ("public", None, "with base")
    assert [one["kind"] for one in found["rows"][0]["evidence"]] == ["mark", "answers"]
    text = " ".join(run_cli(*options).out.split())
    assert all(one in text for one in ("Hits Mark Verdict", "n/a no match", "name 2 of the 2 licensees"))


def test_the_marks_base_is_neither_taken_for_the_unedited_model_nor_written_into(owned):
    assert audit(owned.folder, keys=owned.keys, only="code").harm[0] == "Unknown"
    labelled = owned.keys.model_copy(update={"weights": identify_weights(owned.public)})
    assert audit(owned.folder, keys=labelled, only="code").harm[0] != "Unknown"
    with pytest.raises(InputError, match="never writes into"):
        run(owned, "code", output=owned.base / "report.html")


def test_averaged_licensees_are_named_and_not_recorded(owned, home):
    Keyring().add(owned.keys)
    before = contents(home / "keyring" / "key-sets")
    row = run(owned, "average-licensees").rows[0]
    assert row.mark == "match" and row.values == {"licensees_named": 2, "decoys_named": 0}
    assert contents(home / "keyring" / "key-sets") == before


def test_the_marks_base_sees_through_a_disguise(owned):
    rows = run(owned, "permute,rename").rows
    assert [row.mark for row in rows] == ["match", "match"] and rows[0].hits == rows[0].total


def test_without_a_base_it_takes_both_halves_of_the_disguise():
    model = make_model()
    [keys] = add_marks(model, make_keys(), size=0.05)
    plain, spoilt = weights_of(model), weights_of(mark_attacks.spoil_sketches(copy.deepcopy(model)))
    with Bases() as bases:
        mark = CarriedMark.find(model, Candidate(keys, Keyring()), bases, None)
        found = [mark.test(one) for one in (spoilt, *map(mark_attacks.renamed, (plain, spoilt)))]
    assert list(map(bool, found)) == [True, True, False] and not mark.with_base


def with_base_at(owned, folder):
    [mark] = owned.keys.marks
    moved = mark.model_copy(update={"base": mark.base.model_copy(update={"name": str(folder)})})
    return owned.keys.model_copy(update={"marks": (moved,)})


def test_a_base_that_moved_can_be_named(owned, tmp_path):
    keys = with_base_at(owned, tmp_path / "gone")
    with pytest.warns(PreeWarning, match="shows none.*without its base"):
        without = run(owned, "8bit", keys=keys)
    assert (without.mark, without.base, without.rows[0].mark) == (None, "unedited", None)
    assert run(owned, "8bit", keys=keys, base=owned.base).rows[0].mark == "match"


def test_a_base_that_gives_only_tensors_is_not_held_by_the_thief(owned, tmp_path):
    shutil.copytree(owned.base, tmp_path / "base", ignore=shutil.ignore_patterns("tokenizer*"))
    (tmp_path / "base" / "config.json").write_text('{"model_type": "unheard-of"}')
    keys = with_base_at(owned, tmp_path / "base")
    with pytest.warns(PreeWarning, match="holds the unedited model"):
        result = run(owned, "8bit", keys=keys)
    assert (result.base, result.mark) == ("unedited", "with base")
    with pytest.raises(InputError, match=r"base cannot be loaded.*--unedited"):
        audit(owned.folder, keys=keys)


def test_a_spent_share_reruns_the_rows(owned):
    before = run(owned, "8bit").rows[0]
    Keyring().record(owned.keys.commitment, Ledger.of(spent_shares=[0, 1, 2, 3]))
    assert run(owned, "8bit").rows[0].evidence[0] != before.evidence[0]


def test_a_base_that_fails_meanwhile_gives_no_verdict(owned):
    with Bases() as bases:
        mark = CarriedMark.find(owned.model, Candidate(owned.keys, Keyring()), bases, None)
        bases.give_up(mark.record.base, ModelError("Gone."))
        with pytest.raises(ModelError, match="no longer be read"):
            mark.test(weights_of(owned.model))


def test_without_a_mark_or_a_symmetry_the_row_is_not_run(folders, keys, monkeypatch):
    monkeypatch.setattr("pree_hf.audit.symmetries.blocks_by_kind", lambda model: [])
    rows = audit(folders / "model", folders / "base", keys, only="permute,average-licensees").rows
    assert rows[0].skipped.startswith("Not applicable") and "no mark" in rows[1].skipped


@torch.no_grad()
def test_a_low_rank_copy_keeps_the_mark_until_the_rest_is_reversed(tmp_path):
    public = make_model()
    model = weights.change_differences(tuned(public), public, lambda change: weights.strongest(change, 2))
    [keys] = add_marks(model, make_keys(), base=save_model(tmp_path, public))
    plain, turned = (mark_attacks.extract_low_rank(copy.deepcopy(model), public, 8, one) for one in (0, 2))
    change = plain.model.layers[0].mlp.up_proj.weight - public.model.layers[0].mlp.up_proj.weight
    assert torch.linalg.matrix_rank(change, rtol=1e-3) == 8
    assert [bool(verify(one, keys, evidence="mark")) for one in (plain, turned)] == [True, False]


def test_a_brief_attack_that_beats_the_keys_alone_says_so():
    keys_lost = Row(match=False, conclusive=False, log10_p=-1, evidence=[Finding(kind="answers", log10_p=-1)])
    row = keys_lost.with_mark(Finding(kind="mark", log10_p=-20))
    assert (row.verdict, row.log10_p, row.conclusive) == ("match", -20, True)
    brief = row.not_counted("Too few steps.")
    assert (brief.verdict, brief.keys_match) == ("too brief", False)
