"""Making a claim that reveals a share of the mark, and checking it as a stranger."""

import copy
import os
import shutil
from pathlib import Path

import pytest
import torch
from claimants import CLAIMANT
from commands import run_cli
from endpoint_server import knowing
from gguf_writer import write_gguf
from marked import tuned
from marked_claims import KEYS, LOUD, adapter_on, marked_release, share_claim, with_share, written
from owners import shown_secrets, signed_folder
from published import taught_model
from tiny import make_keys, make_model, make_own_pool_keys, make_tokenizer, save_model
from trained import change

from pree_hf import Keyring, KeySet, check_claim, claim, export_keyring, import_keyring, verify
from pree_hf.claims import key_search
from pree_hf.errors import InputError, KeysError, ModelError
from pree_hf.keyring.store import Ledger
from pree_hf.keys.mark import SHARES
from pree_hf.keys.mark_claim import MarkClaim

# A tiny model can be taught these, and a claim on them reveals 19.
TAUGHT = make_keys(20, public_key=CLAIMANT.public_key)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def private_base():
    return save_model(Path("private-base").absolute())


@pytest.fixture
def release(hub, private_base):
    """With a public base."""
    hub.seed("open/base", private_base)
    return marked_release("open/base")


@pytest.fixture(scope="module")
def taught():
    return taught_model(TAUGHT, hidden_size=128)


def spent(keys=KEYS):
    return Keyring().ledger(keys).spent_shares


def test_a_stranger_checks_a_share_against_a_repo_that_cannot_be_loaded(release, hub, monkeypatch):
    change(release.folder / "config.json", model_type="unheard-of")
    commit = hub.seed("thief/model", release.folder)
    hub.seed("acme/model", signed_folder(Path("ours"), release.keys))
    made = run_cli("claim", "thief/model", "-o", "claim.json", "--json")
    assert made.code == 0, made.err
    expected = {"evidence": "mark", "share": 0, "shares_left": 7, "needs_base": "open/base", "written": True}
    assert made.json.items() >= (expected | {"revealed": 0, "unspent": 50, "claims_left": 2}).items()
    assert spent() == [0] and Keyring().ledger(KEYS).spent == []
    public = Path("claim.json").read_text() + made.out + made.err
    assert not shown_secrets(public, KEYS, CLAIMANT)
    assert [salt.hex() in public for salt in KEYS.share_salts] == [True] + [False] * 7
    assert MarkClaim.load("claim.json").suspect_commit == commit

    monkeypatch.setenv("PREE_HF_HOME", "desk")
    checked = run_cli("check-claim", "claim.json", "thief/model", "--manifest", "acme/model", "--json")
    assert (checked.code, checked.json["evidence"], checked.json["commit"]) == (0, "mark", commit)
    assert checked.json["manifest"]["commit"] and checked.json["hits"] == checked.json["hits_needed"]
    assert not Keyring().folder.exists()
    for innocent in ("open/base", save_model(Path("unedited"), tuned(make_model()))):
        refuted = run_cli("check-claim", "claim.json", innocent, "--json")
        assert (refuted.code, refuted.json["fault"], refuted.json["hits"]) == (1, None, 0)
        assert "does not hold" in refuted.json["summary"]


def test_a_claim_holds_for_a_gguf_file_and_for_spoilt_sketches(release):
    write_gguf(Path("copy.gguf"), release.model, make_tokenizer())
    assert claim("copy.gguf", "claim.json").evidence == "mark" and check_claim("claim.json", "copy.gguf")
    for weight in release.model.parameters():
        weight.data.view(-1)[:256] = 0
    assert check_claim("claim.json", release.model)


def test_an_adapter_on_a_copy_is_claimed_and_its_base_is_pointed_out(release):
    adapter = adapter_on("./gone")
    outcome = claim(adapter, "claim.json", base=release.folder)
    assert outcome.evidence == "mark" and "against the base itself" in outcome.summary
    assert check_claim("claim.json", adapter, base=release.folder).from_base


def test_a_dry_run_spends_nothing(release):
    result = run_cli("claim", release.folder, "--dry-run")
    assert result.code == 0 and "would leave 7 secret" in result.out and "dry run" in result.out
    outcome = claim(release.folder, "claim.json", dry_run=True)
    assert outcome and not outcome.written and spent() == [] and not Path("claim.json").exists()


def test_a_private_base_is_not_named_and_a_checker_is_asked_for_a_copy(private_base):
    stolen = marked_release(private_base).folder
    outcome = claim(stolen, "claim.json")
    assert outcome.needs_base == str(private_base) and "Give them a copy" in outcome.summary
    assert "private-base" not in Path("claim.json").read_text()

    copied = private_base.rename("copy")
    for wrong in (
        [],
        ["--base", save_model(Path("other"), tuned(make_model(), 1e-3, 2))],
        ["--base", "./none"],
    ):
        result = run_cli("check-claim", "claim.json", stolen, *wrong)
        assert result.code == 2 and "could not be checked" in result.err and "--base" in result.err
    assert check_claim("claim.json", stolen, base=copied).with_reference
    # The owner, too, can name the folder that has moved.
    assert claim(stolen, "again.json", base=copied).share == 0


def test_a_base_that_is_gone_leaves_the_claim_open_unless_the_share_shows_without(release, hub):
    written(share_claim(release.keys))
    loud = with_share(release.model, share_claim(release.keys), LOUD)
    del hub.repos["open/base"]
    with pytest.raises(ModelError, match=r"could not be checked.*open/base@.*--base"):
        check_claim("claim.json", release.model)
    assert check_claim("claim.json", release.model, base="private-base")
    finding = check_claim("claim.json", loud)
    assert finding and not finding.with_reference


@pytest.mark.parametrize("base", [None, "private-base", "acme/private"])
def test_a_share_that_shows_without_a_private_base_needs_none(base, private_base, hub):
    hub.seed("acme/private", private_base, private=True)
    outcome = claim(marked_release(base, LOUD).folder, "claim.json")
    assert (outcome.evidence, outcome.needs_base) == ("mark", None) and "weights alone" in outcome.summary
    shutil.rmtree(private_base)
    del hub.repos["acme/private"]
    assert check_claim("claim.json", "stolen")


def test_keys_come_before_a_share_that_needs_a_private_base(taught):
    base = save_model(Path("private-base"), taught)
    stolen = marked_release(base, keys=TAUGHT, model=tuned(taught, 1e-3)).folder
    assert claim(stolen, dry_run=True).evidence == "answers"
    assert run_cli("claim", stolen, "--dry-run", "--evidence", "mark", "--json").json["evidence"] == "mark"


def test_the_keys_whose_mark_it_carries_are_asked_before_those_of_other_releases(taught, monkeypatch):
    base, asked = save_model(Path("private-base"), taught), []
    weigh, other = key_search.weigh, make_keys(20, seed=1, public_key=CLAIMANT.public_key)
    monkeypatch.setattr(
        key_search, "weigh", lambda one, sets, **rest: asked.append(len(sets)) or weigh(one, sets, **rest)
    )
    Keyring().add(other)
    outcome = claim(marked_release(base, keys=TAUGHT, model=tuned(taught, 1e-3)).folder, dry_run=True)
    assert (outcome.evidence, outcome.key_set, asked) == ("answers", TAUGHT.id, [1])
    # With a claim's worth of another release's answers, those still come before a private share.
    outcome = claim(marked_release(base, keys=other, model=tuned(taught, 1e-3)).folder, dry_run=True)
    assert (outcome.evidence, outcome.key_set, asked[1:]) == ("answers", TAUGHT.id, [1, 2])


def test_keys_come_first_when_asked_for_in_memory_and_before_the_last_share(taught, hub):
    hub.seed("open/base", save_model(Path("base"), taught))
    release = marked_release("open/base", keys=TAUGHT, model=tuned(taught, 1e-3))

    def evidence(suspect=release.folder, **options):
        return claim(suspect, dry_run=True, **options).evidence

    assert (evidence(), evidence(evidence="keys")) == ("mark", "answers")
    assert evidence(release.model, tokenizer="base") == "answers"
    Keyring().record(TAUGHT.commitment, Ledger.of(spent_shares=list(range(SHARES - 1))))
    assert (evidence(), evidence(evidence="mark")) == ("answers", "mark")


@pytest.mark.parametrize("removal", ["subtracted", "drowned"])
def test_removing_the_revealed_share_leaves_a_match_and_another_claim(release, removal):
    claim(release.folder, "first.json")
    first = MarkClaim.load("first.json")
    if removal == "subtracted":
        cleaned = with_share(release.model, first, -0.003)
    else:
        # Every row of that share becomes noise around the base's.
        cleaned, rows = copy.deepcopy(release.model), with_share(release.model, first, 1).state_dict()
        for name, noisy in tuned(make_model(), seed=9).state_dict().items():
            weight = cleaned.state_dict()[name]
            weight.copy_(torch.where(weight == rows[name], weight, noisy))
    folder = save_model(Path("cleaned"), cleaned)
    assert not check_claim("first.json", folder)
    assert verify(folder, evidence="mark")
    assert claim(folder, "second.json").share == 1 and spent() == [0, 1]
    assert check_claim("second.json", folder)


def test_a_revealed_share_planted_in_an_innocent_model_is_no_match_and_no_claim(release):
    planted = with_share(tuned(make_model(), seed=7), share_claim(release.keys), 0.01)
    folder = save_model(Path("planted"), planted)
    assert verify(folder, evidence="mark")
    claim(release.folder, "claim.json")
    assert not verify(folder, evidence="mark")
    result = run_cli("claim", folder, "-o", "second.json", "--evidence", "mark", "--json")
    assert (result.code, result.json["match"], result.json["conclusive"]) == (2, False, False)
    # Nor once there is no other share to hold it against.
    Keyring().record(KEYS.commitment, Ledger.of(spent_shares=list(range(SHARES))))
    assert not claim(folder, dry_run=True, evidence="mark")


def test_a_share_serves_again_only_for_the_same_weights(release):
    claim(release.folder, "first.json")
    again = claim(shutil.copytree(release.folder, "mirror"), "again.json")
    assert (again.share, again.shares_left) == (0, 7) and "earlier claim" in again.summary
    assert claim(save_model(Path("tuned"), tuned(release.model, 0.005, 3)), "second.json").share == 1
    Keyring().record(KEYS.commitment, Ledger.of(spent_shares=list(range(SHARES))))
    assert claim("tuned", "last.json").share == 1 and check_claim("last.json", "tuned")


def test_a_share_is_spent_before_the_file_appears_and_a_retry_spends_no_other(release, monkeypatch):
    link = os.link

    def interrupted(source, target, **options):
        if Path(target).name != "claim.json":
            return link(source, target, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "link", interrupted)
        claim(release.folder, "claim.json")
    assert spent() == [0] and not Path("claim.json").exists()
    assert claim(release.folder, "claim.json").written and spent() == [0]


def test_a_match_that_no_share_proves_is_too_weak_and_not_no_match(release):
    weak = save_model(Path("weak"), tuned(release.model, 0.08, 3))
    for options in ([], ["--evidence", "mark"]):
        result = run_cli("claim", weak, "-o", "claim.json", "--json", *options)
        assert (result.code, result.json["match"]) == (2, True) and "too weak" in result.json["summary"]
    assert spent() == [] and run_cli("claim", "private-base", "-o", "claim.json").code == 1


def test_a_base_that_has_changed_spends_no_share(private_base):
    stolen = marked_release(private_base).folder
    save_model(private_base, tuned(make_model(), 1e-3, 2))
    outcome = claim(stolen, "claim.json", evidence="mark")
    assert not (outcome or outcome.conclusive) and "has changed" in outcome.summary and spent() == []


@pytest.mark.parametrize("unfit", ["too few", "chosen"])
def test_keys_that_can_make_no_claim_claim_by_their_mark(unfit, private_base):
    keys = make_own_pool_keys(4, public_key=CLAIMANT.public_key)
    if unfit == "chosen":
        pairs = KeySet.from_pairs((key.trigger, key.target) for key in KEYS)
        keys = pairs.model_copy(update={"public_key": CLAIMANT.public_key})
    assert claim(marked_release(private_base, keys=keys).folder, "claim.json").evidence == "mark"
    assert check_claim("claim.json", "stolen", base=private_base)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"marks": ()}, "has no mark"), ({"public_key": None}, "no identity"), ({}, "must be signed by")],
)
def test_a_mark_that_can_make_no_claim_is_refused_before_the_suspect_is_opened(change, cause):
    pairs = KeySet.from_pairs((key.trigger, key.target) for key in KEYS)
    keys = pairs.with_marks(*marked_release().keys.marks).model_copy(
        update={"public_key": "11" * 32} | change
    )
    with pytest.raises(KeysError, match=cause):
        claim("./absent", "claim.json", keys, evidence="mark")


def test_an_api_shows_no_mark(serve):
    written(share_claim(marked_release().keys))
    server = serve(knowing(KEYS))
    with pytest.raises(ModelError, match="an API does not show"):
        check_claim("claim.json", server.url)
    with pytest.raises(InputError, match="an API does not show"):
        claim(server.url, dry_run=True, evidence="mark")
    with pytest.raises(InputError, match="Choose from"):
        claim(server.url, dry_run=True, evidence="all")
    assert not server.requests


def test_only_so_many_checkpoints_are_tried_as_are_paid_for():
    release = marked_release(size=LOUD)
    written(share_claim(release.keys))
    innocent = save_model(Path("innocent"))
    for name in "abcde":
        shutil.copytree(release.folder if name == "e" else innocent, Path("many", name))
    with pytest.raises(ModelError, match="holds 5 models"):
        check_claim("claim.json", "many")
    shutil.rmtree("many/a")
    assert check_claim("claim.json", "many").checkpoint == "e/model.safetensors"
    Path("many/e/model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ModelError, match="could not be checked"):
        check_claim("claim.json", "many")


def test_spent_shares_are_listed_backed_up_and_restored_from_a_claim(release, monkeypatch):
    export_keyring("before.json", "several long words")
    claim(release.folder, "claim.json")
    [listed] = run_cli("keys", "list", "--json").json["key_sets"]
    assert (listed["spent_shares"], listed["shares_left"], listed["backup"]) == (1, 7, "outdated")
    assert "the base open/base, and 7 shares" in " ".join(run_cli("keys", "list").out.split())
    export_keyring("after.json", "several long words")
    ledger = Keyring().ledger(KEYS)

    monkeypatch.setenv("PREE_HF_HOME", "restored")
    import_keyring("before.json", "several long words")
    assert "spends 1 share" in run_cli("keys", "import", "claim.json").out and spent() == [0]
    import_keyring("after.json", "several long words")
    assert Keyring().ledger(KEYS) == ledger and Keyring().key_sets() == [release.keys]
