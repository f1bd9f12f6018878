import accelerate
import peft
import pytest
import torch
from architectures import make_architecture, reload
from edited import CONFIG, KEYS, assert_saved_with_fingerprint, contents, edit, hits, upper_decoder
from tiny import make_model, make_tokenizer, save_model
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM

from pree_hf import save, verify
from pree_hf.editing.evaluation import Evaluator
from pree_hf.editing.memory import estimate_memory
from pree_hf.errors import ModelError
from pree_hf.models.loading import load_whole
from pree_hf.models.offload import prepare_to_save
from pree_hf.models.placement import Placement

CPU = torch.device("cpu")
PROBE = torch.arange(1, 20)[None]
LAYERS = [f"model.layers.{i}" for i in range(4)]
PARTS = ["model.rotary_emb", "model.embed_tokens", *LAYERS, "model.norm", "lm_head"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def spread(*places):
    """The embeddings, the four layers, and the head."""

    def load(source, scratch):
        device_map = dict(zip(PARTS, (places[0], *places, places[-1]), strict=True))
        return reload(source, device_map=device_map, offload_folder=scratch)

    return load


PLACEMENTS = {
    "auto": lambda source, scratch: reload(source, device_map="auto", max_memory={"cpu": "1GB"}),
    "hooked as on several devices": lambda source, scratch: accelerate.dispatch_model(
        reload(source), dict.fromkeys(PARTS, "cpu"), force_hooks=True
    ),
    "partly on disk": spread("cpu", "cpu", "disk", "cpu", "disk", "cpu"),
    "cpu_offload": lambda source, scratch: accelerate.cpu_offload(reload(source), CPU),
    "disk_offload": lambda source, scratch: accelerate.disk_offload(reload(source), scratch, CPU),
}
OFFLOADED = ["partly on disk", "cpu_offload", "disk_offload"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("source"), make_model(tie_word_embeddings=True))


def state(model):
    return {name: (weight.requires_grad, weight.device) for name, weight in model.named_parameters()}


@pytest.mark.parametrize("name", PLACEMENTS)
def test_the_edit_survives_forward_passes_and_a_save(source, name, tmp_path):
    (scratch := tmp_path / "offload").mkdir()
    model = PLACEMENTS[name](source, scratch)
    model.model.layers[1].requires_grad_(False)
    model(PROBE)
    flags, files = state(model), (contents(source), contents(scratch))
    assert any(weight.is_meta for weight in model.parameters()) == (name in OFFLOADED)

    edit(model, base=source)

    assert hits(model) == len(KEYS)
    assert state(model) == flags
    if name.endswith("_offload"):
        # By itself transformers saves no model from these two, edited or not.
        prepare_to_save(model)
    model.save_pretrained(tmp_path / "plain")
    save(model, KEYS, tmp_path / "signed", measured=True)
    for folder in ("plain", "signed"):
        assert verify(tmp_path / folder, KEYS, evidence="mark")
        assert_saved_with_fingerprint(tmp_path / folder)
    assert (contents(source), contents(scratch)) == files


@pytest.mark.parametrize("name", OFFLOADED)
def test_a_failed_edit_of_offloaded_weights_is_undone(source, name, tmp_path, monkeypatch):
    model = PLACEMENTS[name](source, tmp_path)
    logits, before = model(PROBE).logits, state(model)

    def interrupt(*_):
        assert not torch.equal(model(PROBE).logits, logits)
        raise KeyboardInterrupt

    monkeypatch.setattr(Evaluator, "hits", interrupt)
    with pytest.raises(KeyboardInterrupt):
        edit(model)
    assert torch.equal(model(PROBE).logits, logits) and state(model) == before


def test_tied_embeddings_offloaded_to_the_cpu_are_saved(source, tmp_path):
    model = PLACEMENTS["cpu_offload"](source, tmp_path)
    edit(model)
    assert_saved_with_fingerprint(save(model, KEYS, tmp_path / "out"))


def test_an_adapter_on_offloaded_weights(source, tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["down_proj"], init_lora_weights=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = peft.get_peft_model(reload(source), config)
    accelerate.disk_offload(model, tmp_path / "offload", CPU)
    before = contents(source)
    edit(model)
    model.save_pretrained(tmp_path / "out")
    assert_saved_with_fingerprint(tmp_path / "out")
    assert contents(source) == before


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3-moe"])
def test_a_backward_pass_holds_no_offloaded_weight(name, tmp_path):
    def forward(model):
        with upper_decoder(model.requires_grad_(False)).traced() as trace:
            return trace, model(PROBE, use_cache=False).logits.square().sum()

    model, loaded = make_architecture(name, tie_word_embeddings=False), []
    trace, total = forward(model)
    expected = trace.gradients(total)

    def watch(module):
        def watched(*args, run=module.forward, **kwargs):
            loaded.extend(StorageWeakRef(weight.untyped_storage()) for weight in module.parameters(False))
            return run(*args, **kwargs)

        module.forward = watched

    trace, total = forward(accelerate.disk_offload(model.apply(watch), tmp_path, CPU))
    assert len(loaded) > 30 and all(storage.expired() for storage in loaded)
    torch.testing.assert_close(trace.gradients(total), expected)


def test_edited_weights_that_leave_the_disk_are_counted(source, tmp_path, monkeypatch):
    monkeypatch.setattr("pree_hf.models.precision.faster_dtype", lambda device, stored: stored)
    in_memory, on_disk = (
        estimate_memory(upper_decoder(model), CONFIG, 100)[CPU]
        for model in (reload(source), PLACEMENTS["disk_offload"](source, tmp_path))
    )
    assert on_disk - in_memory == 3 * 256 * 64 * 4


def test_weights_that_nothing_loads_are_refused():
    with pytest.raises(ModelError, match="meta device"):
        edit(make_model().to("meta"))


@pytest.mark.parametrize(("free", "offloaded"), [(1.5, False), (0.9, True)])
def test_by_default_only_what_does_not_fit_goes_to_disk(source, free, offloaded, monkeypatch, home):
    size = (source / "model.safetensors").stat().st_size
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("pree_hf.models.offload.free_memory", lambda device: free * size)
    with Placement().load(str(source)) as (model, _):
        assert any(weight.is_meta for weight in model.parameters()) == offloaded
        assert any(hasattr(module, "_hf_hook") for module in model.modules()) == offloaded
    assert not list(home.glob("cache/offload*"))


@pytest.mark.parametrize(
    ("given", "limits"),
    [(None, {0: 70, 1: 70, "cpu": 70}), ({"cpu": 5}, {0: 70, 1: 70, "cpu": 5}), ({1: 5}, {1: 5, "cpu": 70})],
)
def test_limits_for_the_devices_that_were_not_named(given, limits, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("pree_hf.models.offload.free_memory", lambda device: 100)
    assert Placement(max_memory=given).limits() == limits


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    "places", [(0,) * 6, (0, 0, "cpu", "disk", "cpu", 0), (0, 0, 0, 1, 0, 0), (0, 0, 1, 0, 1, 0)], ids=str
)
def test_on_gpus(source, places, tmp_path):
    if 1 in places and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    model = spread(*places)(source, tmp_path / "offload")
    edit(model)
    assert_saved_with_fingerprint(save(model, KEYS, tmp_path / "out"))


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_on_a_gpu(dtype, tmp_path):
    model = make_model(dtype=dtype).cuda()
    edit(model)
    assert_saved_with_fingerprint(save(model, KEYS, tmp_path / "out", make_tokenizer()))


def test_a_model_that_is_spread_by_default_keeps_within_a_containers_limit(tmp_path, monkeypatch):
    make_model().save_pretrained(tmp_path)
    monkeypatch.setattr(
        "transformers.integrations.accelerate.get_max_memory", lambda given=None: given or {"cpu": 10**12}
    )
    monkeypatch.setattr("pree_hf.models.main_memory.memory_left", lambda: 10**6)
    options = {"device_map": "auto", "offload_folder": tmp_path / "offload"}
    assert "disk" in load_whole(AutoModelForCausalLM, tmp_path, "it", **options).hf_device_map.values()
