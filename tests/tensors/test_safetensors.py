"""Plain weights in a folder, sound and hostile."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from gguf_writer import write_gguf
from safetensors.torch import save_file
from tiny import make_model, make_tokenizer
from weight_files import assert_holds, assert_true_costs, matrices_of, weights_in

from pree_hf.errors import ModelError
from pree_hf.suspects.local.checkpoints import choose_checkpoints
from pree_hf.tensors import files
from pree_hf.tensors.opening import open_weights


def write(folder, header, data=b"", length=None):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes((length or len(text)).to_bytes(8, "little") + text + data)
    return folder


def entry(shape=(2, 4), offsets=(0, 16), dtype="F16"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "options", [{}, {"max_shard_size": "100KB"}, {"max_shard_size": "100KB", "variant": "v"}]
)
def test_a_saved_model_is_read_exactly(tmp_path, dtype, options):
    model = make_model(dtype=dtype, num_hidden_layers=1)
    model.save_pretrained(tmp_path, **options)
    with open_weights(*choose_checkpoints(tmp_path, None, None, None)) as weights:
        assert_holds(weights, matrices_of(model))
        assert not weights.remote and not weights.unreadable


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu])
def test_every_float_of_one_byte_has_the_value_that_torch_gives_it(tmp_path, dtype):
    every = torch.arange(256, dtype=torch.uint8).view(dtype).reshape(16, 16)
    save_file({"w": every}, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(weights_in(tmp_path).matrices["w"].read(0, 16), every.float())


def test_experts_follow_each_other_and_what_is_no_matrix_is_left_out(tmp_path, randn):
    experts, integers = randn(3, 16, 48), torch.ones(4, 4, dtype=torch.int32)
    others = {"norm": randn(8), "empty": randn(0, 4), "attn.bias": integers.bool(), "up.trellis": integers}
    save_file({"experts": experts} | others, tmp_path / "model.safetensors")
    weights = weights_in(tmp_path)
    assert_holds(weights, {"experts": experts.flatten(0, 1)})
    assert list(weights.unreadable) == ["up.trellis"]
    assert_true_costs(lambda: weights_in(tmp_path), "experts")


@pytest.mark.parametrize(
    ("header", "length", "message"),
    [
        ({"w": entry()}, 2**60, "declares a header of"),
        ({"w": entry()}, 20, "not a JSON object"),
        (b"[" * 100_000, None, "not a JSON object"),
        (b"\xff\xfe\xfd", None, "not a JSON object"),
        ({"w": entry(offsets=(16, 32))}, None, "beyond its end"),
        ({"w": entry(), "v": entry((2, 2), (8, 16))}, None, "overlap"),
        ({"w": entry(), "v": entry()}, None, "overlap"),
        ({"w": entry((2**20, 2**20))}, None, "does not fit its bytes"),
        ({"w": entry((2**40, 2**40), (0, 2**81))}, None, "huge shape"),
        ({"w": entry((-2, -4))}, None, "malformed entry"),
        ({"w": entry((2.0, 4))}, None, "malformed entry"),
        ({"w": entry((1,) * 1000 + (8,))}, None, "malformed entry"),
        ({"w": entry(offsets=(-16, 0))}, None, "malformed entry"),
        ({"w": entry(dtype=["F16"])}, None, "malformed entry"),
        ({"w": None}, None, "malformed entry"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lying_header_is_refused(tmp_path, header, length, message):
    with pytest.raises(ModelError, match=f"'model.safetensors' of .* is damaged: .*{message}"):
        weights_in(write(tmp_path, header, bytes(16), length))


def test_a_file_cut_short_anywhere_is_refused(tmp_path):
    path = write(tmp_path, {"w": entry()}, bytes(16)) / "model.safetensors"
    matrix = weights_in(tmp_path).matrices["w"]
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ModelError, match="is damaged"):
            weights_in(tmp_path)
    with pytest.raises(ModelError, match="ends too soon"):
        matrix.read(0, 1)


def test_a_clone_without_its_large_files_is_explained(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match="git lfs pull"):
        weights_in(tmp_path)


def test_a_huge_matrix_is_read_only_in_slices(tmp_path):
    path = write(tmp_path, {"w": entry((2**15, 2**15), (0, 2**31))}) / "model.safetensors"
    os.truncate(path, path.stat().st_size + 2**31)
    matrix = weights_in(tmp_path).matrices["w"]
    assert matrix.read(2**15 - 1, 2**15).shape == (1, 2**15)
    for width in None, 1:
        with pytest.raises(ModelError, match="too large to read at once"):
            matrix.read(0, 2**15, width)


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        (["../other.safetensors"], "not a .safetensors file in its folder"),
        (["absent.safetensors"], "is incomplete"),
        ([f"{number}.safetensors" for number in range(2000)], "huge model"),
    ],
)
def test_a_hostile_index_is_refused(tmp_path, shards, message):
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict(enumerate(shards))})
    )
    with pytest.raises(ModelError, match=message):
        weights_in(tmp_path)


def test_a_link_out_of_the_folder_is_not_read(tmp_path):
    (suspect := tmp_path / "suspect").mkdir()
    (suspect / "model.safetensors").symlink_to(
        write(tmp_path, {"w": entry()}, bytes(16)) / "model.safetensors"
    )
    with pytest.raises(ModelError, match="link that leaves its folder"):
        weights_in(suspect)


def test_kept_reads_are_bounded(monkeypatch):
    monkeypatch.setattr(files, "_KEPT_BYTES", 25)
    fetched = []
    file = files.File(
        "file", 100, lambda offset, size: fetched.append(offset) or bytes(size), files.KeptReads()
    )
    for offset, size in (0, 10), (10, 10), (0, 5), (20, 10), (0, 10), (10, 10):
        assert len(file.read(offset, size, keep=True)) == size
    assert fetched == [0, 10, 20, 10]


def test_safetensors_and_gguf_import_no_torch(tmp_path):
    model = make_model(num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    write_gguf(tmp_path / "model.gguf", model, make_tokenizer())
    code = """
import sys
from pree_hf.models.checkpoints import find_checkpoints, locate
from pree_hf.tensors.opening import open_weights
for checkpoint in find_checkpoints(locate(sys.argv[1])):
    with open_weights(checkpoint) as weights:
        print(len([matrix.read(0, 1) for matrix in weights.matrices.values()]))
print({"torch", "transformers"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "9\n9\nset()\n"


class Payload:
    def __reduce__(self):
        return print, ("it ran",)


def test_a_pickle_is_read_from_the_disk_alone(tmp_path, hub):
    model = make_model(dtype=torch.bfloat16, num_hidden_layers=1)
    state = {
        name: one.T.contiguous().T if one.dim() == 2 else one for name, one in model.state_dict().items()
    }
    torch.save(state, tmp_path / "pytorch_model.bin")
    assert_holds(weights_in(tmp_path), matrices_of(model))
    hub.seed("thief/copy", tmp_path)
    with pytest.raises(ModelError, match="is a pickle, which cannot be read in slices"):
        weights_in("thief/copy")
    assert not hub.bytes_served


@pytest.mark.parametrize("state", [{"w": Payload()}, [1], {"w": torch.zeros(1).expand(2**20, 2**20)}])
def test_a_hostile_pickle_is_refused(tmp_path, capsys, state):
    torch.save(state, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="is damaged"):
        weights_in(tmp_path)
    assert not capsys.readouterr().out
