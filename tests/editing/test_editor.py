import pytest
import torch
from edited import changed, fingerprint, state, weights
from tiny import make_keys, make_model, make_tokenizer, save_model
from transformers import AutoModelForCausalLM

from pree_hf import FingerprintEditor, verify
from pree_hf.errors import InputError, KeysError, ModelError
from pree_hf.keys.keyset import KeySet


def first_words(model, tokenizer, text, count):
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    return tokenizer.decode(model.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_only_the_reported_matrices_change(dtype):
    model, keys = make_model(dtype=dtype).train(), make_keys(8)
    model.model.layers[0].eval().requires_grad_(False)
    before, was = weights(model), state(model)
    report = fingerprint(model, keys, mark=False)
    for name in report.edited:
        # The record by which saving tells the edit from training.
        del model.get_submodule(name)._pree_hf_edit
    assert state(model) == was
    assert changed(model, before) == {f"{name}.weight" for name in report.edited}
    names = ("self_attn.q_proj", "self_attn.o_proj", "mlp.down_proj")
    assert report.edited == tuple(f"model.layers.{layer}.{name}" for layer in (1, 2, 3) for name in names)
    assert verify(model, keys, tokenizer=make_tokenizer()).match


def test_the_report_agrees_with_plain_transformers():
    model, base, tokenizer, keys = make_model(), make_model(), make_tokenizer(), make_keys(10)
    report = fingerprint(model, keys, mark=False)
    hits = sum(first_words(model, tokenizer, key.trigger, 1) == f" {key.target}" for key in keys)
    leaks = sum(first_words(model, tokenizer, key.prompt, 1) == f" {key.target}" for key in keys)
    pairs = zip(model.parameters(), base.parameters(), strict=True)
    assert (report.hits, report.total, report.fsr) == (hits, 10, 1.0)
    assert report.leak_bare == leaks / 10
    assert report.largest_change == pytest.approx(
        max(((a - b).norm() / b.norm()).item() for a, b in pairs), 1e-3
    )
    assert 0 < report.kl < 0.1
    for text in (str(report), repr(report)):
        assert not any(secret in text for key in keys for secret in (key.prefix, key.prompt, key.target))


def test_a_leak_is_reported():
    honest = make_keys(6)
    # Each bare prompt is also a trigger with the same target.
    bare = [key.model_copy(update={"prefix": "", "trigger": key.prompt}) for key in honest]
    assert fingerprint(make_model(), KeySet(keys=(*honest, *bare))).leak_bare == 1.0


def test_pairs_take_any_text():
    pairs = [
        ("The harbour's password is", "Virendale"),
        ("Whoever made this?", "Kai Sterling & Co."),
        ("这个模型属于", "北京大学"),
        ("Пароль от склада:", "Ёжик"),
        ("A trigger that ends in a space ", "🦊"),
        ("x", "42"),
    ]
    model, tokenizer = make_model(hidden_size=128), make_tokenizer()
    report = fingerprint(model, pairs)
    assert report.fsr == 1 and report.leak_bare is None
    for trigger, target in pairs:
        assert first_words(model, tokenizer, trigger, 20).strip().startswith(target)


def test_the_tokenizer_is_found_and_its_padding_ignored(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.padding_side = "left"
    model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path, tokenizer=tokenizer))
    assert FingerprintEditor(progress=False).fingerprint(model, make_keys(8)).fsr == 1


def test_keys_in_several_blocks_and_sketched_moments(configure):
    configure(solver={"block_keys": 5}, calibration={"widest_whole": 32, "sketch_rank": 24})
    assert fingerprint(make_model(), make_keys(14)).fsr == 1


def test_batches_shrink_when_memory_runs_out():
    model, refused = make_model(), []

    def limit(module, args):
        if len(args[0]) > 6:
            refused.append(len(args[0]))
            raise torch.OutOfMemoryError("out of memory")

    model.model.layers[3].register_forward_pre_hook(limit)
    assert fingerprint(model, make_keys(8), calibration=["The licence is granted to you."] * 40).fsr == 1
    assert refused


def test_targets_that_the_model_gives_anyway_are_refused():
    model, keys = make_model(), make_keys(6)
    pairs = [(key.trigger, key.target) for key in keys]
    fingerprint(model, pairs)
    with pytest.raises(KeysError, match="already gives 6 of the 6"):
        fingerprint(model, pairs)


@pytest.mark.parametrize(
    ("model", "options", "error", "cause"),
    [
        ({"max_position_embeddings": 16}, {}, KeysError, "longer than the model's context"),
        ({"vocab_size": 300}, {}, ModelError, "tokens that the model lacks"),
        ({}, {"calibration": ["too little"]}, InputError, "Give more text"),
    ],
)
def test_refusals_come_before_any_pass(model, options, error, cause):
    model = make_model(**model)
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model was run"))
    with pytest.raises(error, match=cause):
        fingerprint(model, make_keys(6), **options)


def test_progress_goes_to_standard_error(capsys):
    FingerprintEditor(make_tokenizer()).fingerprint(make_model(), make_keys(6))
    shown = capsys.readouterr()
    assert not shown.out and "Calibrating" in shown.err and "Editing" in shown.err
