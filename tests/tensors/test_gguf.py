"""GGUF files, written by the format's own library."""

import struct
import sys

import gguf
import numpy as np
import pytest
from gguf_writer import write_gguf
from tiny import make_model, make_tokenizer
from weight_files import (
    assert_holds,
    assert_reads,
    assert_true_costs,
    matrices_of,
    read_or_refuse,
    weights_in,
)

from pree_hf.errors import ModelError
from pree_hf.models.checkpoints import find_checkpoints
from pree_hf.models.source import locate

Type = gguf.GGMLQuantizationType
RANDOM = np.random.default_rng(0)


def write(folder, tensors, architecture="llama", kind=None, settings=(), **options):
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture, **options)
    for name, value in dict(settings).items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, array in tensors.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def test_a_model_is_read_as_transformers_holds_it(tmp_path):
    model = make_model(num_hidden_layers=2).half()
    write_gguf(tmp_path / "model.gguf", model, make_tokenizer())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    expected = {names.get_name(name, [".weight"]): one for name, one in matrices_of(model).items()}
    assert_holds(weights := weights_in(tmp_path), expected)
    keys = weights.matrices[name := "blk.1.attn_k.weight"]
    for start in range(32):
        for stop in range(start + 1, 33):
            np.testing.assert_array_equal(keys.read(start, stop), expected[name][start:stop])
    assert_true_costs(lambda: weights_in(tmp_path), name)


def test_rows_are_put_back_only_where_the_converter_moves_them(tmp_path):
    tensors = {"blk.1.attn_k.weight": (rows := floats(16, 8))}
    write(tmp_path, tensors, "qwen2", settings={"qwen2.attention.head_count": 4})
    assert_holds(weights_in(tmp_path), tensors)
    write(tmp_path, tensors, "deci", settings={"deci.attention.head_count_kv": [0, 2]})
    assert_reads(
        *weights_in(tmp_path).matrices.values(), rows.reshape(2, 4, 2, 8).swapaxes(1, 2).reshape(16, 8)
    )


@pytest.mark.parametrize("kind", gguf.quants._type_traits, ids=lambda kind: kind.name)
def test_slices_of_every_type_and_of_stacked_experts(tmp_path, kind):
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    # Bytes this small make no scale infinite.
    blocks = RANDOM.integers(0, 64, (2, 8, 512 // weights * size), np.uint8)
    write(tmp_path, {"blk.0.ffn_up_exps.weight": blocks}, kind=kind)
    assert_reads(*weights_in(tmp_path).matrices.values(), gguf.dequantize(blocks, kind).reshape(16, 512))
    assert_true_costs(lambda: weights_in(tmp_path), "blk.0.ffn_up_exps.weight")


def test_a_split_model_is_one_checkpoint(tmp_path, hub):
    tensors = {f"blk.{layer}.ffn_up.weight": floats(16, 64) for layer in range(5)}
    write(tmp_path, tensors, split_max_tensors=2)
    assert [one.path for one in find_checkpoints(locate(tmp_path))] == ["model-00001-of-00003.gguf"]
    hub.seed("thief/copy", tmp_path)
    assert_holds(weights_in("thief/copy"), tensors)
    (tmp_path / "model-00002-of-00003.gguf").unlink()
    with pytest.raises(ModelError, match="no file 'model-00002-of-00003"):
        weights_in(tmp_path)
    (tmp_path / "model-00001-of-00003.gguf").rename(tmp_path / "a.gguf")
    with pytest.raises(ModelError, match="one part of a split model"):
        weights_in(tmp_path)


def test_a_long_header_takes_few_requests_and_its_numbers_are_passed_over(tmp_path):
    tokens = [f"token {number}" for number in range(30_000)]
    write(tmp_path, {"w": floats(512, 512)}, settings={"tokens": tokens, "types": [1] * 100_000})
    traffic = weights_in(tmp_path).traffic
    assert traffic.bytes < sum(8 + len(token) for token in tokens) + 60_000
    assert traffic.requests < 12


def test_a_type_that_cannot_be_unpacked_is_named(tmp_path):
    weights = weights_in(write(tmp_path, {"codes": np.ones((4, 4), np.int8), "w": floats(4, 4)}))
    assert (list(weights.matrices), list(weights.unreadable)) == (["w"], ["codes"])


def test_a_missing_library_names_the_extra(tmp_path, monkeypatch):
    write(tmp_path, {"w": floats(4, 4)})
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ModelError, match=r"pree-hf\[quantized\]"):
        weights_in(tmp_path)


def test_an_adapter_is_not_taken_for_a_model(tmp_path):
    with pytest.raises(ModelError, match="is an adapter in GGUF"):
        weights_in(write(tmp_path, {"w": floats(4, 4)}, settings={"general.type": "adapter"}))


def header(tensors=0, settings=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, settings)


def text(value):
    return struct.pack("<Q", len(value)) + value


def entry(*shape, kind=Type.F32, offset=0, name=b"w"):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"GGML", "not a GGUF file"),
        (header(version=3 << 24), "little-endian"),
        (header(tensors=2**60), "declares 1,152"),
        (header(settings=2**60), "declares 0 tensors and 1,152"),
        (header(settings=1) + struct.pack("<Q", 2**63), "name of absurd length"),
        (header(settings=1) + text(b"a") + struct.pack("<IIQ", 9, 8, 2**60), "list of 1,152"),
        (header(settings=1) + text(b"a") + struct.pack("<IIQQ", 9, 8, 2, 2**63), "ends too soon"),
        (header(1, 1) + text(b"a") + struct.pack("<IIQ", 9, 6, 2**60), "ends too soon"),
        (header(settings=1) + text(b"a") + struct.pack("<IIQ", 9, 9, 1), "unknown type"),
        (header(settings=1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "alignment"),
        (header(1) + entry(*[1] * 9), "9 dimensions"),
        (header(1) + entry(2**40, 2**40), "impossible shape"),
        (header(1) + entry(100, 2, kind=Type.Q4_K), "impossible shape"),
        (header(1) + entry(2**20, 2**20), "beyond its end"),
        (header(2) + entry(4, 4) + entry(4, 4, offset=32, name=b"v"), "overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lying_header_is_refused(tmp_path, content, message):
    (tmp_path / "model.gguf").write_bytes(content + bytes(256))
    with pytest.raises(ModelError, match=f"is damaged: .*{message}"):
        weights_in(tmp_path)


def test_a_header_that_needs_endless_requests_is_refused(tmp_path):
    with (tmp_path / "model.gguf").open("wb") as file:
        file.write(header(settings=4000))
        for _ in range(4000):
            file.write(text(b"a") + struct.pack("<IQ", 8, 2**14))
            file.seek(2**14, 1)
    with pytest.raises(ModelError, match="headers far longer"):
        weights_in(tmp_path)


def test_any_damage_is_read_or_refused(tmp_path):
    settings = {"llama.attention.head_count": 2, "tokens": ["a", "bc"], "general.alignment": 32}
    blocks = gguf.quantize(floats(8, 32), Type.Q8_0)
    path = write(tmp_path, {"blk.0.attn_q.weight": blocks}, kind=Type.Q8_0, settings=settings) / "model.gguf"
    sound = path.read_bytes()
    assert read_or_refuse(tmp_path)
    for place in range(len(sound) - blocks.size):
        for byte in 0, 255:
            path.write_bytes(sound[:place] + bytes([byte]) + sound[place + 1 :])
            read_or_refuse(tmp_path)
        path.write_bytes(sound[:place])
        assert not read_or_refuse(tmp_path)
