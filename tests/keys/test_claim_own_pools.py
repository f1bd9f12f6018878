"""What a pool and a reference for each key let a forger try, in a claim of version 2."""

import json

import pytest
from claimants import CLAIMANT, claim_on, own_pool_keys
from tiny import POOL

from pree_hf.errors import InputError
from pree_hf.keys import draw
from pree_hf.keys.claim import Claim, fit_to_reveal
from pree_hf.keys.claim_file import KIND
from pree_hf.keys.crypto import Identity

KEYS = own_pool_keys()
CLAIM = claim_on(KEYS, range(25, 50))
FOUND = {"suspect": None, "suspect_commit": None, "suspect_model": None, "rendering": "text"}


def forge(change, size=32):
    """Its hashes and signature are in order, over keys that `change(index)` alters before the commitment."""
    keys = [
        {"index": i, "salt": f"{i:064x}", "prompt": "is", "trigger": f"Town {i} is"}
        | {"message": f"Go on: town {i}. Town {i} is", "pool": POOL[:size], "reference": [0] * size}
        | change(i)
        for i in range(25)
    ]
    salts = [bytes.fromhex(key["salt"]) for key in keys]
    fields = [
        (key["prompt"], key["trigger"], key["message"], *draw.own_pool(key["pool"], key["reference"]))
        for key in keys
    ]
    leaves = list(map(draw.leaf, range(25), salts, fields))
    root = draw.root(bytes.fromhex(CLAIMANT.public_key), "", draw.OWN_POOL_PROTOCOL, size, leaves)
    for index, key in enumerate(keys):
        key["target"] = draw.target(root, index, salts[index], key["pool"])
    committed = {"commitment": root.hex(), "leaves": [leaf.hex() for leaf in leaves], "keys": keys}
    version = {"format_version": 2, "protocol": draw.OWN_POOL_PROTOCOL, "evidence": "answers"}
    return Claim.signed(CLAIMANT, kind=KIND, owner=None, **version, **committed, **FOUND)


def after_the_draw(change):
    return CLAIM.signed_anew(CLAIMANT, keys=[key | change(key) for key in CLAIM.model_dump()["keys"]])


def test_honest_claims_have_no_fault():
    read = Claim.from_bytes(CLAIM.to_bytes())
    assert (read.format_version, read.fault(), read.run, read.hits_needed) == (2, None, range(25, 50), 21)
    assert forge(lambda index: {}).fault() is None


def test_it_shows_no_text_pool_or_reference_of_a_hidden_key():
    text = json.dumps(json.loads(CLAIM.to_bytes()))
    for index, key in enumerate(KEYS):
        parts = key.prefix, json.dumps(key.pool), json.dumps(key.reference)
        assert [part in text for part in parts] == [25 <= index < 50] * 3
    assert KEYS.secret not in text


def _swapped(key):
    """The word that a stranger gives takes the target's place."""
    pool = ["the" if word == key["target"] else word for word in key["pool"]]
    return {"pool": pool, "target": "the"}


@pytest.mark.parametrize(
    "change",
    [
        _swapped,
        lambda key: {"pool": key["pool"][::-1]},
        lambda key: {"reference": [-(10**6) * (word == key["target"]) for word in key["pool"]]},
        lambda key: {"message": f"So: {key['message']}"},
    ],
    ids=["word", "order", "reference", "message"],
)
def test_a_pool_or_a_reference_that_was_made_after_the_draw(change):
    assert "not one that it committed to" in after_the_draw(change).fault()


def test_targets_that_were_chosen_from_the_true_pools():
    assert "chosen, not drawn" in after_the_draw(lambda key: {"target": key["pool"][0]}).fault()


@pytest.mark.parametrize(
    ("small", "cause"),
    [(range(1, 25), "not of the size committed to"), (range(25), "not made by its signer")],
)
def test_pools_of_two_words_under_a_commitment_to_32(small, cause):
    """A stranger would hit every other key."""
    assert cause in forge(lambda i: {"pool": POOL[:2], "reference": [0, 0]} if i in small else {}).fault()


def test_small_pools_that_are_owned_up_to_take_more_keys():
    assert "a proof takes" in forge(lambda index: {}, size=2).fault()


def test_a_reference_of_another_length():
    assert "not of the size" in forge(lambda i: {"reference": [0]} if i == 7 else {}).fault()


@pytest.mark.parametrize("word", [POOL[0], POOL[0].upper(), f"{POOL[0]} Street", f"*{POOL[0]}", ""])
def test_one_key_whose_pool_repeats_or_overlaps(word):
    assert "pool of key 9 repeats" in forge(lambda i: {"pool": [*POOL[:31], word]} if i == 9 else {}).fault()


def test_numbered_pools_are_withheld_key_by_key():
    numbered = {"pool": [f"w{number}" for number in range(32)]}
    assert list(forge(lambda i: numbered if i < 4 else {}).withheld()) == [0, 1, 2, 3]
    assert forge(lambda i: numbered if i < 4 else {}).fault() is None
    assert "numbered words" in forge(lambda i: numbered if i < 5 else {}).fault()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        # One lucky answer must not count again under another pool.
        (lambda i: {"trigger": "Town is", "pool": POOL[i : i + 32]}, "repeats a trigger"),
        (lambda i: {"trigger": f"Say it.\n{i} is", "prompt": f"{i} is", "message": "Say it."}, "a message"),
        (lambda i: {"salt": "00" * 32}, "repeats a salt"),
        (lambda i: {"message": f"{' '.join(POOL[:32])} Town {i} is"}, "spells out its own target"),
        (lambda i: {"message": f"Use SHA-256. Town {i} is"}, "names the means"),
    ],
)
def test_what_version_1_refuses(change, cause):
    assert cause in forge(change).fault()


def test_a_stolen_shortened_or_reordered_claim():
    assert "not made by its signer" in CLAIM.signed_anew(Identity.generate()).fault()
    assert "number of keys" in CLAIM.signed_anew(CLAIMANT, leaves=CLAIM.leaves[:50]).fault()
    assert "out of order" in CLAIM.signed_anew(CLAIMANT, keys=CLAIM.model_dump()["keys"][::-1]).fault()
    far = after_the_draw(lambda key: {"index": 10**30} if key["index"] == 49 else {})
    assert "not one that it committed to" in far.fault()


def test_the_kind_of_evidence_is_signed():
    edited = json.dumps(CLAIM.model_dump() | {"evidence": "ranks"}).encode()
    assert "changed after it was signed" in Claim.from_bytes(edited).fault()


def test_lucky_keys_from_all_over_a_set_prove_nothing():
    """A stranger that gives each pool's first word hits one key in 32, and here more than a block takes."""
    keys = own_pool_keys(1000)
    lucky = [index for index in fit_to_reveal(keys) if keys.keys[index].target == keys.keys[index].pool[0]]
    assert len(lucky) >= 25 and "a proof takes" in claim_on(keys, lucky).fault()


def test_keys_on_both_sides_of_a_blocks_edge_are_judged_on_both_blocks():
    assert claim_on(KEYS, range(24, 49)).fault() == "it reveals 25 keys, and a proof takes 27"


def _with_first_key(**fields):
    return {"keys": [CLAIM.model_dump()["keys"][0] | fields]}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 1}, "has no 'pool'"),
        ({"protocol": draw.PROTOCOL}, "unknown query protocol"),
        ({"pool": POOL}, "no field of version 2"),
        ({"pool": None}, "no field of version 2"),
        ({"evidence": None}, "has no 'evidence'"),
        ({"evidence": "hearsay"}, "'evidence' is malformed"),
        ({"evidence": "mark"}, "nothing of a mark"),
        (_with_first_key(pool=None), "key 25 has no 'pool'"),
        (_with_first_key(reference=None), "key 25 has no 'reference'"),
        (_with_first_key(pool=["x"]), "at least 2"),
        (_with_first_key(pool=["x" * 65, "y"]), "at most 64"),
        *((_with_first_key(reference=[one] * 32), "reference") for one in (0.5, True, "1", 10**10)),
    ],
)
def test_what_is_malformed_is_named(change, cause):
    with pytest.raises(InputError, match=cause):
        Claim.from_bytes(json.dumps(CLAIM.model_dump() | change).encode())
