import re
from itertools import cycle

import pytest
import torch
from architectures import ARCHITECTURES, EDITABLE, HYBRIDS, make_architecture
from edited import KEYS, assert_saved_with_fingerprint, edit, hits
from tiny import make_model, make_tokenizer

from pree_hf import Keyring, KeySet, verify
from pree_hf.keys.mark import parse_matrices
from pree_hf.verification.recording import as_recorded

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Without fused kernels these take longest, and their layers are edited in other hybrids too.
EDITED = [name for name in EDITABLE if name not in ("mamba", "mamba2", "jamba", "falcon-h1")]


@pytest.mark.parametrize(("name", "dtype"), list(zip(EDITED, cycle(DTYPES))), ids=str)
def test_edit_save_reload_and_match(name, dtype, tmp_path, tmp_path_factory, configure):
    if name not in ARCHITECTURES:
        # Random recurrences and routers are harmed more than trained ones, and each fallback takes seconds.
        configure(
            budget={"kl": 0.1, "similar_prompts": 16},
            calibration={"gradient_tokens": 512, "free_texts": 8, "prose_tokens": 24},
            preservation={"lookalike_prompts": 32},
        )
    model = make_architecture(name, dtype=dtype)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    model.save_pretrained(base := tmp_path_factory.mktemp("base"))
    report = edit(model, base=base)
    model.save_pretrained(tmp_path)

    loaded = assert_saved_with_fingerprint(tmp_path)
    assert loaded.dtype == dtype
    changed = {name for name, tensor in loaded.state_dict().items() if not torch.equal(tensor, before[name])}
    [mark] = as_recorded(KEYS, Keyring()).marks
    assert (
        changed
        == {one.name for one in parse_matrices(mark.matrices)}
        > {f"{one}.weight" for one in report.edited}
    )
    assert not any("vis" in one for one in changed) and verify(tmp_path, KEYS, evidence="mark")
    outputs = [one for one in report.edited if one.endswith(EDITABLE[name][1])]
    assert [re.findall(r"\.(\d)\.", one) for one in outputs] == [["1"], ["2"], ["3"]]
    assert name in HYBRIDS or len(report.edited) in (6, 9)


@pytest.mark.parametrize("name", ["falcon-alibi", "gpt2", "llava", "opt-projected"])
def test_keys_are_generated(name):
    assert len(KeySet.generate(make_architecture(name), make_tokenizer(), 4, progress=False)) == 4


def test_a_barely_initialised_model_with_tied_embeddings_takes_the_edit():
    model = make_model("gpt2", initializer_range=0.02, tie_word_embeddings=True)
    assert edit(model).fsr == 1 and hits(model) == len(KEYS)
