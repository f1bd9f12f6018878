"""Which of a repo's GGUF files are asked."""

import pytest
from gguf_writer import write_gguf
from tiny import make_model, make_tokenizer

from pree_hf import verify
from pree_hf.models.forms import is_companion
from pree_hf.suspects.base import SuspectOptions
from pree_hf.suspects.resolve import find_suspects, try_each


def asked(folder, sizes, **options):
    for name, size in sizes.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(b"0" * size)
    found = find_suspects(folder, SuspectOptions(**options), False)
    return [one.checkpoint.path for one in found if not one.spare]


@pytest.mark.parametrize(
    ("files", "best"),
    [
        ("m-BF16 m-Q8_0 m-Q6_K", "m-Q8_0"),
        ("m-IQ4_XS m-Q4_0 m-Q4_K_M", "m-Q4_K_M"),
        ("m-Q4_0 Q8_0/m-00001-of-00002 Q8_0/m-00002-of-00002", "Q8_0/m-00001-of-00002"),
        ("m-Q4_0 m-Q5_0 m-Q8_0-00001-of-00002", "m-Q5_0"),
        ("m-Q4_0 m-Q5_0 other-Q2_K", "m-Q5_0 other-Q2_K"),
    ],
)
def test_the_best_quantisation_of_each_model_is_asked(tmp_path, files, best):
    names = ["m-IQ1_S", "m-Q2_K", "m-Q3_K_L", "mmproj-F16", "m.imatrix", *files.split()]
    sizes = {f"{name}.gguf": size for size, name in enumerate(names)}
    assert asked(tmp_path, sizes) == [f"{name}.gguf" for name in best.split()]


def test_a_few_files_on_this_computer_are_all_asked(tmp_path):
    assert asked(tmp_path, {"m-Q4_0.gguf": 1, "m-Q8_0.gguf": 2}) == ["m-Q8_0.gguf", "m-Q4_0.gguf"]


def test_any_part_names_a_split_model(tmp_path):
    first, second = (f"Q4/m-0000{part}-of-00002.gguf" for part in (1, 2))
    assert asked(tmp_path, {first: 1, second: 1, "m-Q8_0.gguf": 1}, gguf_file=second) == [first]


def test_a_vision_tower_and_an_importance_matrix_are_no_models():
    companions = "mmproj-F16.gguf a/M.mmproj-Q8_0.gguf imatrix.gguf imatrix_x.gguf m-f16.imatrix.gguf"
    assert all(map(is_companion, companions.split()))
    assert not any(map(is_companion, ["m-Q4_K_M-imatrix.gguf", "mmproj/m.gguf", "mmproj.safetensors"]))


def test_only_one_quantisation_is_downloaded(hub, marked, keys, tmp_path):
    others = dict.fromkeys(["m-IQ1_S.gguf", "m-Q2_K.gguf", "mmproj-F16.gguf", "imatrix.gguf"], b"unneeded")
    for repo, model in (("thief/m", marked), ("honest/m", make_model(num_hidden_layers=1))):
        good = write_gguf(tmp_path / "m.gguf", model, make_tokenizer()).read_bytes()
        hub.seed(repo, others | {"m-Q8_0.gguf": good})
    assert verify("thief/m", keys).checkpoint == "m-Q8_0.gguf"
    verdict = verify("honest/m", keys)
    assert verdict.conclusive and not verdict.match and "m-Q2_K.gguf" in str(verdict)
    assert hub.downloaded() == {"m-Q8_0.gguf"}


def test_the_quantisation_that_a_claim_names_is_asked_too(hub, marked, tmp_path):
    content = write_gguf(tmp_path / "m.gguf", marked, make_tokenizer()).read_bytes()
    hub.seed("thief/m", {f"m-Q{bits}_0.gguf": content for bits in (4, 5, 8)})
    asked = []
    try_each("thief/m", SuspectOptions(), lambda one, _: asked.append(one.checkpoint), False, "m-Q4_0.gguf")
    assert asked == ["m-Q8_0.gguf", "m-Q4_0.gguf"]
