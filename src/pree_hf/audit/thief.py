"""The keys of a thief, who has this package but not the owner's secret."""

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.keygen.config import KeygenConfig
from pree_hf.keygen.generate import generate_keys
from pree_hf.keys.keyset import KeySet

THIEF_SECRET = b"a thief's own secret".ljust(32)


def thief_keys(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, count: int) -> KeySet:
    """Made just as an owner's are. No keyring is touched."""
    config = KeygenConfig(count, owner=None, prompts=None, prefixes=None, target=None)
    return generate_keys(model, tokenizer, config, secret=THIEF_SECRET, public_key="0" * 64, progress=False)
