import hashlib
import hmac
import json
from collections import Counter
from pathlib import Path

import pytest
from scipy.stats import chisquare
from tiny import POOL

from pree_hf.keys import draw
from pree_hf.keys.keyset import KeySet, Question

FIXTURE = Path(__file__).parent / "stored" / "key_set_v1.json"
QUESTIONS = [Question("As told,", f"No. {i} is", f"As told, No. {i} is") for i in range(200)]


def targets(questions=QUESTIONS, pool=POOL, secret=bytes(32), public_key="11" * 32):
    keys = KeySet.with_drawn_targets(questions, pool, secret=secret, public_key=public_key)
    return [pool.index(key.target) for key in keys]


@pytest.mark.parametrize(
    "change",
    [
        {"questions": [*QUESTIONS[:-1], QUESTIONS[-1]._replace(trigger="Another")]},
        {"questions": [*QUESTIONS[:-1], QUESTIONS[-1]._replace(message="Another")]},
        {"questions": [*QUESTIONS[:-1], QUESTIONS[-1]._replace(prompt="Another")]},
        {"questions": QUESTIONS[:-1]},
        {"public_key": "12" * 32},
        {"pool": [*POOL[:-1], "Another"]},
        {"secret": b"\1" * 32},
    ],
    ids=["trigger", "message", "prompt", "count", "owner", "pool", "secret"],
)
def test_any_change_redraws_every_target(change):
    assert targets() == targets()
    # By chance, one in 256 stays.
    assert sum(a == b for a, b in zip(targets(), targets(**change), strict=False)) < 6


def test_targets_are_uniform_even_if_a_forger_repeats_one_salt():
    counts = Counter(draw.target(bytes(32), index, bytes(32), POOL) for index in range(20_000))
    assert chisquare([counts[word] for word in POOL]).pvalue > 0.001


def test_fields_and_domains_cannot_run_together():
    spellings = [("leaf", "ab", "c"), ("leaf", "a", "bc"), ("leaf", "abc"), ("root", "abc"), ("leafabc",)]
    assert len({draw.digest(*spelling) for spelling in spellings}) == len(spellings)


def test_a_version_1_file_loads_and_is_written_the_same():
    keys = KeySet.load(FIXTURE)
    assert (keys.id, keys.owner, keys.drawn, len(keys)) == ("6879cbef12862b2d", "Acme", True, 5)
    assert json.loads(keys.to_bytes()) == json.loads(FIXTURE.read_bytes())


def test_the_documented_encoding_gives_the_stored_targets():
    def encode(tag, *fields):
        parts = [f if isinstance(f, bytes) else str(f).encode() for f in (f"pree-hf/{tag}", *fields)]
        return b"".join(len(part).to_bytes(8, "big") + part for part in parts)

    def h(*fields):
        return hashlib.sha256(encode(*fields)).digest()

    file = json.loads(FIXTURE.read_bytes())
    keys, pool = file["keys"], file["pool"]
    salts = [hmac.digest(bytes.fromhex(file["secret"]), encode("salt", i), "sha256") for i in range(5)]
    leaves = [
        h("leaf", i, salts[i], key["prompt"], key["trigger"], key.get("message", key["trigger"]))
        for i, key in enumerate(keys)
    ]
    root = h("root", bytes.fromhex(file["public_key"]), "", file["protocol"], h("pool", *pool), *leaves)
    drawn = [pool[int.from_bytes(h("target", root, i, salts[i]), "big") % len(pool)] for i in range(5)]
    assert drawn == [key["target"] for key in keys]
