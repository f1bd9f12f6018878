"""Key sets and claims from any texts, made without a model."""

from owners import stored_identity
from tiny import POOL

from pree_hf.keys.claim import Claim
from pree_hf.keys.keyset import KeySet, Question

CLAIMANT = stored_identity()


def keys_with(questions, pool=POOL):
    """A question may be given as its trigger alone."""
    questions = [Question("", one, one) if isinstance(one, str) else one for one in questions]
    return KeySet.with_drawn_targets(questions, pool, secret=bytes(32), public_key=CLAIMANT.public_key)


def claim_on(keys, indices):
    found = {"suspect": None, "suspect_commit": None, "suspect_model": None, "rendering": "text"}
    return Claim.revealing(keys, indices, CLAIMANT, **found)
