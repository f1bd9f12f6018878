"""Claims from marks by a claimant who has the suspect's weights, and signs whatever serves."""

import json
import random
from pathlib import Path

import pytest
from claimants import CLAIMANT
from commands import run_cli
from marked import add_marks, tuned
from marked_claims import KEYS, LOUD, adapter_on, share_claim, with_share, written
from safetensors.torch import save_file
from tiny import make_model, make_own_pool_keys, save_model

from pree_hf import Keyring, check_claim, import_keyring
from pree_hf.claims.shares import testing
from pree_hf.claims.shares.testing import committed_reference, score_share
from pree_hf.errors import InputError, KeysError, ModelError
from pree_hf.keys.claim_runs import CHECKPOINTS, CLAIM_LOG10_P
from pree_hf.keys.crypto import Identity
from pree_hf.keys.mark import SHARES, parse_matrices, share_leaf
from pree_hf.keys.mark_claim import SHARE_TRIES
from pree_hf.marks.locating import Locator, Reader, sketch_of
from pree_hf.marks.shares import Reference
from pree_hf.suspects.resolve import MAX_CHECKPOINTS
from pree_hf.tensors.memory import weights_of

# Somebody else's model, which was made without any of these signs.
INNOCENT = tuned(make_model(), seed=5)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def claim_of_copy(base=None, size=0.003):
    """The forger marks a copy of the innocent model, so that the claim lists just its matrices."""
    [keys] = add_marks(own := tuned(INNOCENT, 0), KEYS, base=base, size=size)
    return share_claim(keys), own


def with_reference(claim, model):
    """Signed anew, with the digest of this model's weights and the leaf that goes with it."""
    locator = Locator(parse_matrices(tuple(claim.matrices)), claim.transposed, Reader(weights_of(model)))
    digest = Reference(locator, claim.share, salt := bytes.fromhex(claim.salt)).digest
    leaves = [share_leaf(0, salt, digest).hex(), *claim.share_leaves[1:]]
    return claim.signed_anew(CLAIMANT, reference=digest.hex(), share_leaves=leaves)


def test_the_suspect_less_the_claimants_signs_is_no_reference():
    claim, _ = claim_of_copy(save_model(Path("base")))
    crafted = with_share(INNOCENT, claim, -0.003)
    save_model(Path("crafted"), crafted)
    recommitted = with_reference(claim, crafted)
    # It would prove anything, if the signs stayed as they were.
    reference = committed_reference(recommitted, weights_of(crafted))
    assert score_share(claim, weights_of(INNOCENT), reference, CLAIM_LOG10_P).log10_p <= CLAIM_LOG10_P

    with pytest.raises(ModelError, match="not those that the claim commits to"):
        check_claim(written(claim), INNOCENT, base="crafted")
    swapped = claim.signed_anew(CLAIMANT, reference=recommitted.reference)
    assert "not one that it committed to" in check_claim(written(swapped), INNOCENT, base="crafted").fault
    # Committing to it draws other signs, however often that is tried.
    for _ in range(5):
        claim = with_reference(claim, crafted)
        save_model(Path("crafted"), crafted)
        finding = check_claim(written(claim), INNOCENT, base="crafted")
        assert finding.fault is None and finding.log10_p > -3
        crafted = with_share(INNOCENT, claim, -0.003)


def test_whatever_shapes_the_test_draws_other_signs():
    claim, own = claim_of_copy(size=LOUD)
    assert check_claim(written(claim), own)
    *kept, last = claim.matrices
    name, shape, sketch = last.split()
    salt = "ab" * 32
    changes = [
        {"matrices": kept},
        {"matrices": [*kept, last, last]},
        {"matrices": [*kept, f"{name} {shape} {sketch[::-1]}"]},
        {"matrices": [*kept, f"other {shape} {sketch}"]},
        {"matrices": [*kept, f"{name} 1{shape} {sketch}"]},
        {"transposed": True},
        {"share_leaves": [*claim.share_leaves[:-1], salt]},
        {
            "salt": salt,
            "share_leaves": [share_leaf(0, bytes.fromhex(salt), b"").hex(), *claim.share_leaves[1:]],
        },
    ]
    for change in changes:
        finding = check_claim(written(claim.signed_anew(CLAIMANT, **change)), own)
        assert finding.fault is None and finding.log10_p > -3, change


def test_a_claim_cannot_be_stolen_or_borrow_another_sets_manifest():
    claim, own = claim_of_copy(size=LOUD)
    others = make_own_pool_keys(public_key="22" * 32)
    licensees = KEYS.for_licensee("Globex", KEYS)
    forgeries = [
        (claim.signed_anew(Identity.generate()), "not made by its signer"),
        (claim.model_copy(update={"owner": "Thief"}), "changed after it was signed"),
        (claim.signed_anew(CLAIMANT, share=1), "not one that it committed to"),
        *(
            (share_claim(*add_marks(own, keys, size=LOUD)), "not made by its signer")
            for keys in (others, licensees)
        ),
    ]
    for forged, fault in forgeries:
        result = run_cli("check-claim", written(forged), "./absent")
        assert result.code == 1 and fault in " ".join(result.out.split())
        with pytest.raises(KeysError, match=fault):
            import_keyring("claim.json")
    assert not Keyring().ledgers()


def test_every_choice_after_the_draw_is_paid_for():
    claim, own = claim_of_copy(size=LOUD)
    assert SHARE_TRIES == SHARES * 2 * MAX_CHECKPOINTS and CHECKPOINTS == MAX_CHECKPOINTS
    paid = score_share(claim, weights_of(own), None, -1e9).log10_p
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(testing, "SHARE_TRIES", 1)
        assert 10 ** (paid - score_share(claim, weights_of(own), None, -1e9).log10_p) == pytest.approx(64)


def test_one_matrix_listed_many_times_and_in_odd_shapes_gains_nothing():
    claim, _ = claim_of_copy()
    name = claim.matrices[0].split()[0]
    rows = INNOCENT.get_parameter(name).detach().numpy()
    # Every row can start a matrix of any height, under the same name.
    lines = [
        f"{name} {height}x64 {sketch_of(rows[row:]).hex()}" for row in range(60) for height in (1, 7, 64, 999)
    ]
    for seed in range(10):
        random.Random(seed).shuffle(lines)
        forged = claim.signed_anew(CLAIMANT, matrices=[claim.matrices[0]] * 50 * (seed % 2) + lines)
        assert check_claim(written(forged), INNOCENT).log10_p > -2


def test_huge_or_countless_matrices_cost_little():
    claim, _ = claim_of_copy()
    name, _, sketch = claim.matrices[0].split()
    huge = [f"{name} 999999999x64 {sketch}", f"wide 999999999x999999999 {sketch}"] * 8
    assert not check_claim(written(claim.signed_anew(CLAIMANT, matrices=huge)), INNOCENT)

    # The sketch of every row leads the search on, one read at a time.
    model = make_model(hidden_size=256, intermediate_size=1024, num_hidden_layers=1, vocab_size=4096)
    rows = [row for one in model.parameters() if one.shape[1:] == (256,) for row in one.detach().numpy()]
    lines = [f"m 1x256 {sketch_of(row).hex()}" for row in rows]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ModelError, match="than a check may take"):
        patch.setattr(testing, "_MOST_COMPARISONS", 2**21)
        check_claim(written(claim.signed_anew(CLAIMANT, matrices=lines)), model)


def test_a_base_is_read_only_so_far(monkeypatch):
    claim, own = claim_of_copy(save_model(Path("base")))
    assert check_claim(written(claim), own, base="base")
    for limit in ("_MOST_BASE_BYTES", "_MOST_STORED"):
        with monkeypatch.context() as patch, pytest.raises(ModelError, match=r"may take|huge model"):
            patch.setattr(testing, limit, 10)
            check_claim("claim.json", own, base="base")


@pytest.mark.parametrize(
    "change",
    [
        {"base": {"name": "/etc", "commit": "a" * 40}},
        {"base": {"name": "../base", "commit": "a" * 40}},
        {"base": {"name": "base", "commit": None}},
        {"base": {"name": "open/base", "commit": "../../main"}},
        {"base": {"name": "open/base", "commit": "a" * 40}, "reference": None},
        {"share": SHARES},
        {"share": -1},
        {"share_leaves": ["ab" * 32] * (SHARES + 1)},
        {"matrices": [f"a 1x1 {'0' * 64}\n"]},
        {"matrices": [f"a 0x1 {'0' * 64}"]},
        {"matrices": [f"a 1x1 {'0' * 64}"] * 100_001},
        {"format_version": 1},
        {"keys": []},
    ],
    ids=lambda change: str(change)[:50],
)
def test_a_malformed_claim_is_refused(change):
    fields = claim_of_copy(save_model(Path("base")))[0].model_dump()
    Path("claim.json").write_text(json.dumps(fields | change))
    with pytest.raises(InputError, match="is damaged"):
        check_claim("claim.json", "./absent")


@pytest.mark.parametrize("name", ["open/base", "open/two..dots"])
def test_a_claims_base_is_never_a_folder_on_the_checkers_disk(name, hub):
    claim, own = claim_of_copy(save_model(Path(name)))
    named = claim.signed_anew(CLAIMANT, base={"name": name, "commit": "a" * 40})
    with pytest.raises(ModelError, match="cannot serve as the base"):
        check_claim(written(named), own)


def test_a_hostile_base_is_not_downloaded(hub):
    claim, own = claim_of_copy(save_model(Path("base")))
    for files in ({"pytorch_model.bin": bytes(2**22)}, {"model.safetensors": b"\xff" * 2**22}):
        base = {"name": "evil/base", "commit": hub.seed("evil/base", files, replace=True)}
        with pytest.raises(ModelError, match="cannot serve as the base"):
            check_claim(written(claim.signed_anew(CLAIMANT, base=base)), own)
    assert hub.bytes_served["evil/base"] < 2**20


def test_the_claimants_private_base_is_not_put_under_an_adapter():
    claim, own = claim_of_copy(save_model(Path("base")), LOUD)
    adapter = adapter_on(str(save_model(Path("innocent").absolute(), INNOCENT)))
    with pytest.raises(ModelError, match="could not be checked"):
        check_claim(written(claim), adapter, base=save_model(Path("supplied"), own))
    assert not check_claim("claim.json", adapter, base="base")


def test_a_mark_in_an_adapters_base_is_told_as_the_bases(hub):
    claim, own = claim_of_copy(size=LOUD)
    commit = hub.seed("claimant/model", save_model(Path("own"), own))
    finding = check_claim(written(claim), adapter_on("claimant/model"))
    assert finding and (finding.from_base, finding.base, finding.base_commit) == (
        True,
        "claimant/model",
        commit,
    )
    assert finding.summary.startswith("The claim holds for the base") and "no copying" in finding.summary
    assert check_claim("claim.json", adapter_on("./gone"), base="own").from_base


def test_a_mark_in_an_adapters_own_files_is_told_as_its_own():
    claim, own = claim_of_copy(size=LOUD)
    # Its files replace every matrix of the innocent model that lies beside them.
    save_model(Path(adapter_on("./gone")), INNOCENT)
    save_file(own.state_dict(), "adapter/adapter_model.safetensors")
    finding = check_claim(written(claim), "adapter")
    assert finding and finding.from_base is False and finding.summary.startswith("The claim holds: adapter")
