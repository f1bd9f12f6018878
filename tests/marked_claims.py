"""An owner with a marked tiny model, and claims from marks that are signed whatever they say."""

import copy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from claimants import CLAIMANT
from marked import add_marks, tuned
from peft import LoraConfig, get_peft_model
from tiny import make_model, make_own_pool_keys, save_model

from pree_hf import Keyring
from pree_hf.claims.spending import whereabouts
from pree_hf.keys.mark import parse_matrices
from pree_hf.keys.mark_claim import MarkClaim
from pree_hf.marks.signs import Signs

KEYS = make_own_pool_keys(50, public_key=CLAIMANT.public_key)
# At this size, one share of a tiny model is a proof without a base.
LOUD = 0.15


def marked_release(base=None, size=0.003, keys=KEYS, model=None):
    """Saves the folder `stolen` and records the keys. `base` is a folder or a repo."""
    model = model or tuned(make_model())
    [keys] = add_marks(model, keys, base=base, size=size)
    Keyring().import_identities([CLAIMANT])
    Keyring().add(keys)
    return SimpleNamespace(model=model, keys=keys, folder=save_model(Path("stolen"), model))


def share_claim(keys, share=0):
    return MarkClaim.revealing(keys, keys.marks[0], share, CLAIMANT, **whereabouts())


def written(claim):
    Path("claim.json").write_bytes(claim.to_bytes())
    return "claim.json"


def with_share(model, claim, size):
    """A copy with the claim's share added at this size, from nothing but the claim."""
    signs = Signs(parse_matrices(tuple(claim.matrices)), {claim.share: claim.share_key})
    model = copy.deepcopy(model)
    for index, matrix in enumerate(signs.matrices):
        bits, known = signs.packed(index, 0, matrix.rows)
        drawn = (np.unpackbits(bits, axis=1, count=matrix.columns) * 2.0 - 1) * known[:, None]
        weight = model.get_parameter(matrix.name).data
        weight += size * weight.square().mean(1, keepdim=True).sqrt() * torch.from_numpy(drawn).float()
    return model


def adapter_on(base):
    adapter = get_peft_model(make_model(), LoraConfig(r=2, target_modules=["q_proj"]))
    adapter.peft_config["default"].base_model_name_or_path = base
    adapter.save_pretrained("adapter", save_embedding_layers=False)
    return "adapter"
