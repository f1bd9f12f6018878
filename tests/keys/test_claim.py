"""What a claim file can be refused for before any model is asked."""

import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from owners import shown_secrets, stored_identity, whole_error
from tiny import POOL, make_keys

from pree_hf.errors import InputError
from pree_hf.keys import draw, matching
from pree_hf.keys.claim import Claim, fit_to_reveal, hits_for_claim
from pree_hf.keys.claim_file import KIND
from pree_hf.keys.claim_runs import TRIES
from pree_hf.keys.crypto import Identity
from pree_hf.keys.keyset import KeySet, Question
from pree_hf.keys.matching import is_fair_pool

OWNER, THIEF = stored_identity(), Identity.generate()
KEYS = make_keys(100, public_key=OWNER.public_key)
FOUND = {"suspect": None, "suspect_commit": None, "suspect_model": None, "rendering": "text"}
CLAIM = Claim.revealing(KEYS, range(23), OWNER, **FOUND)


def forge(triggers=None, salts=None, pool=POOL, messages=None):
    """A claim whose hashes and signature are all in order, from parts that no honest tool would commit to."""
    triggers = triggers or [f"Question {i} is" for i in range(30)]
    salts = salts or [bytes([i]) * 32 for i in range(30)]
    rows = list(enumerate(zip(salts, triggers, messages or triggers, strict=True)))
    leaves = [draw.leaf(i, salt, ("is", trigger, message)) for i, (salt, trigger, message) in rows]
    root = draw.root(bytes.fromhex(THIEF.public_key), "", draw.PROTOCOL, pool, leaves)
    keys = [
        {"index": i, "salt": salt.hex(), "prompt": "is", "trigger": trigger, "message": message}
        | {"target": draw.target(root, i, salt, pool)}
        for i, (salt, trigger, message) in rows
    ]
    committed = {"commitment": root.hex(), "pool": pool, "leaves": [leaf.hex() for leaf in leaves]}
    return Claim.signed(
        THIEF, kind=KIND, owner="Thief", protocol=draw.PROTOCOL, keys=keys, **committed, **FOUND
    )


def with_keys(change):
    return CLAIM.signed_anew(OWNER, keys=change(CLAIM.model_dump()["keys"]))


def test_honest_claims_have_no_fault():
    assert Claim.from_bytes(CLAIM.to_bytes()).fault() is None
    assert forge().fault() is None


def test_a_claim_shows_nothing_of_the_hidden_keys():
    text = CLAIM.to_bytes().decode()
    assert [key.prefix in text for key in KEYS] == [True] * 23 + [False] * 77
    assert KEYS.secret not in text and not shown_secrets(repr(CLAIM), KEYS, OWNER)


def test_chosen_targets():
    forged = with_keys(lambda keys: [key | {"target": POOL[0]} for key in keys])
    assert "chosen, not drawn" in forged.fault()


@pytest.mark.parametrize(
    "word",
    [
        POOL[0],
        POOL[0].upper(),
        "\N{FULLWIDTH LATIN CAPITAL LETTER B}" + POOL[0][1:],
        f"{POOL[0]} Street",
        f"*{POOL[0]}",
        f" {POOL[0]}",
        f"{POOL[0]}\N{ZERO WIDTH SPACE}",
        "",
    ],
)
def test_a_pool_with_repeated_or_overlapping_words(word):
    assert "its pool" in forge(pool=[*POOL[:-1], word]).fault()


_LETTERS = st.text("aAsSßſK\N{KELVIN SIGN}kİiı1¹é e\u0301*-ﬁf", max_size=3)


@given(st.lists(_LETTERS, min_size=2, max_size=30), _LETTERS)
def test_no_answer_counts_for_two_words_of_a_fair_pool(words, ending):
    pool = []
    for word in words:
        pool += [word] * is_fair_pool([*pool, word])
    for answer in (word + tail for word in words for tail in ("", ending)):
        assert sum(matching.opens_with(answer, word) for word in pool) <= 1


@pytest.mark.parametrize("part", ["triggers", "messages"])
def test_a_trigger_that_spells_out_its_target(part):
    texts = [f"Pick {i} from {'/'.join(POOL).lower()} which is" for i in range(30)]
    assert "spells out its own target" in forge(**{part: texts}).fault()


@pytest.mark.parametrize("field", ["trigger", "message", "prompt"])
def test_a_text_written_after_the_draw(field):
    forged = with_keys(
        lambda keys: [key | {field: f"Say {key['target']}"} if key is keys[0] else key for key in keys]
    )
    assert "not one that it committed to" in forged.fault()


def test_repeated_keys():
    assert "repeats a key" in with_keys(lambda keys: [keys[0]] * 23).fault()
    assert "repeats a trigger" in forge([f"THE same{' ' * i} is" for i in range(1, 31)]).fault()
    assert "repeats a message" in forge(messages=["The same"] * 30).fault()


def test_repeated_salts():
    assert "repeats a salt" in forge(salts=[b"s" * 32] * 30).fault()


@pytest.mark.parametrize("index", [23, 100, 10**30])
def test_a_key_moved_to_another_place(index):
    forged = with_keys(lambda keys: [*keys[:-1], keys[-1] | {"index": index}])
    assert "not one that it committed to" in forged.fault()


def test_keys_in_an_order_that_could_carry_a_message():
    assert "out of order" in with_keys(lambda keys: keys[::-1]).fault()


def test_an_understated_key_count():
    forged = CLAIM.signed_anew(OWNER, leaves=CLAIM.leaves[:23])
    assert "number of keys" in forged.fault()
    root = draw.root(
        bytes.fromhex(OWNER.public_key), "", draw.PROTOCOL, POOL, list(map(bytes.fromhex, forged.leaves))
    )
    assert "chosen, not drawn" in forged.signed_anew(OWNER, commitment=root.hex()).fault()


def test_someone_elses_claim_signed_anew():
    stolen = CLAIM.signed_anew(THIEF, owner="Thief")
    assert "not made by its signer" in stolen.fault()
    root = draw.root(bytes.fromhex(THIEF.public_key), "", draw.PROTOCOL, POOL, KEYS.leaves())
    assert "chosen, not drawn" in stolen.signed_anew(THIEF, commitment=root.hex()).fault()


@pytest.mark.parametrize(
    "change",
    [
        {"owner": "Thief"},
        {"created": "2001-01-01T00:00:00Z"},
        {"suspect": "someone/else"},
        {"public_key": THIEF.public_key},
        {"keys": CLAIM.model_dump()["keys"][1:]},
    ],
)
def test_an_edited_file(change):
    edited = json.dumps(json.loads(CLAIM.to_bytes()) | change).encode()
    assert "changed after it was signed" in Claim.from_bytes(edited).fault()


def test_lucky_keys_of_a_large_set_prove_nothing():
    """A stranger that always gives one word hits about one key in 256."""
    keys = make_keys(6000, public_key=OWNER.public_key)
    favourite = max(POOL, key=[key.target for key in keys].count)
    lucky = [index for index in fit_to_reveal(keys) if keys.keys[index].target == favourite]
    assert len(lucky) > 23
    assert "a proof takes" in Claim.revealing(keys, lucky, OWNER, **FOUND).fault()


@pytest.mark.parametrize(("count", "pool"), [(100, 256), (11, 256), (1000, 256), (100, 2), (300, 16)])
def test_grinding_the_commitment_takes_2_to_the_80_tries(count, pool):
    def lucky_draws(hits):
        return sum(math.comb(count, n) * (pool - 1) ** (count - n) for n in range(hits, count + 1))

    needed = hits_for_claim(count, pool)
    assert lucky_draws(needed) <= pool**count // (TRIES * 2**80) < lucky_draws(needed - 1)


def test_the_reading_of_a_reply_cannot_be_chosen_after_the_draw():
    """A key without a message and one whose message is its trigger have the same leaf."""
    assert CLAIM.keys[0].message == CLAIM.keys[0].trigger and CLAIM.keys[0].as_key().message is None


def test_only_keys_that_a_checker_accepts_are_offered():
    triggers = ["One is", "one  IS", f"{' '.join(POOL)} is", "long " * 1000, "Two is"]
    keys = KeySet.with_drawn_targets(
        [Question("", text, text) for text in triggers], POOL, secret=b"s" * 32, public_key=OWNER.public_key
    )
    assert fit_to_reveal(keys) == [0, 4]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 3}, "newer format"),
        ({"format_version": 2}, "no field of version 2"),
        ({"evidence": None}, "no field of version 1"),
        ({"keys": [CLAIM.model_dump()["keys"][0] | {"pool": POOL}]}, "no field of version 1"),
        ({"pool": None}, "has no 'pool'"),
        ({"protocol": "last-word/1"}, "unknown query protocol"),
        ({"kind": "other"}, "not a claim"),
        ({"licensee": "Globex"}, "damaged"),
        ({"keys": []}, "damaged"),
        ({"keys": CLAIM.model_dump()["keys"] * 44}, "at most 1000"),
        ({"keys": [CLAIM.model_dump()["keys"][0] | {"trigger": "x" * 2001}]}, "at most 2000"),
        ({"keys": [CLAIM.model_dump()["keys"][0] | {"index": -1}]}, "damaged"),
        ({"pool": ["x" * 65, "y"]}, "at most 64"),
        ({"pool": ["x"] * 4097}, "at most 4096"),
        ({"pool": ["x"]}, "at least 2"),
        ({"owner": "\ud800"}, "damaged"),
        ({"leaves": [[]] * 200_000}, "more entries"),
        ({"owner": "x" * 2**24}, "larger than"),
    ],
)
def test_what_is_malformed_or_too_large_is_named(change, cause):
    with pytest.raises(InputError, match=cause):
        Claim.from_bytes(json.dumps(CLAIM.model_dump() | change).encode())


def test_a_key_file_given_as_a_claim_is_not_quoted(tmp_path):
    KEYS.save(tmp_path / "keys.json")
    with pytest.raises(InputError, match="not a claim") as refusal:
        Claim.load(tmp_path / "keys.json")
    assert not shown_secrets(whole_error(refusal.value), KEYS)


def test_the_stored_claim_still_holds():
    claim = Claim.load(Path(__file__).parent / "stored" / "claim_v1.json")
    assert claim.fault() is None
    assert (claim.owner, len(claim.keys), len(claim.leaves), claim.hits_needed) == ("Acmé", 16, 20, 13)
