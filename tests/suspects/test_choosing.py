"""Which of a repo's GGUF files are asked."""

import pytest
from gguf_writer import write_gguf
from tiny import make_model, make_tokenizer

from pree_hf import verify
from pree_hf.errors import ModelError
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


def test_a_few_files_are_all_asked(tmp_path):
    assert asked(tmp_path, {"m-Q4_0.gguf": 1, "m-Q8_0.gguf": 2}) == ["m-Q8_0.gguf", "m-Q4_0.gguf"]


def test_any_part_names_a_split_model(tmp_path):
    first, second = (f"Q4/m-0000{part}-of-00002.gguf" for part in (1, 2))
    assert asked(tmp_path, {first: 1, second: 1, "m-Q8_0.gguf": 1}, gguf_file=second) == [first]


def test_a_vision_tower_and_an_importance_matrix_are_no_models():
    companions = "mmproj-F16.gguf a/M.mmproj-Q8_0.gguf imatrix.gguf imatrix_x.gguf m-f16.imatrix.gguf"
    assert all(map(is_companion, companions.split()))
    assert not any(map(is_companion, ["m-Q4_K_M-imatrix.gguf", "mmproj/m.gguf", "mmproj.safetensors"]))


LESSER = dict.fromkeys([f"m-{kind}.gguf" for kind in ("IQ1_S", "Q2_K", "Q3_K_S", "Q3_K_L")], b"unneeded")


@pytest.fixture
def stolen(marked, tmp_path):
    return write_gguf(tmp_path / "stolen.gguf", marked, make_tokenizer()).read_bytes()


@pytest.fixture
def innocent(tmp_path):
    return write_gguf(tmp_path / "own.gguf", make_model(num_hidden_layers=1), make_tokenizer()).read_bytes()


def test_only_one_of_many_quantisations_is_downloaded(hub, stolen, keys):
    hub.seed("thief/m", LESSER | {"mmproj-F16.gguf": b"?", "imatrix.gguf": b"?", "m-Q8_0.gguf": stolen})
    assert verify("thief/m", keys).checkpoint == "m-Q8_0.gguf"
    assert hub.downloaded() == {"m-Q8_0.gguf"}


@pytest.mark.parametrize("name", ["m-Q4_0.gguf", "mmproj-F16.gguf"])
def test_an_innocent_file_does_not_hide_a_stolen_one(hub, stolen, innocent, keys, name):
    hub.seed("thief/m", {"m-Q8_0.gguf": innocent, name: stolen})
    assert verify("thief/m", keys).checkpoint == name


def test_quantisations_that_were_not_asked_leave_a_miss_undecided(hub, stolen, innocent, keys):
    hub.seed("thief/m", LESSER | {"m-Q8_0.gguf": innocent, "m-Q4_0.gguf": stolen})
    verdict = verify("thief/m", keys)
    assert not (verdict.match or verdict.conclusive) and "--gguf-file" in str(verdict)
    assert verify("thief/m", keys, gguf_file="m-Q8_0.gguf").conclusive


def test_the_quantisation_that_a_claim_names_is_asked_too(hub, stolen):
    hub.seed("thief/m", LESSER | {f"m-Q{bits}_0.gguf": stolen for bits in (4, 5, 8)})
    asked = []
    with pytest.raises(ModelError, match="names may lie"):
        try_each(
            "thief/m", SuspectOptions(), lambda one, _: asked.append(one.checkpoint), False, "m-Q4_0.gguf"
        )
    assert asked == ["m-Q8_0.gguf", "m-Q4_0.gguf"]
