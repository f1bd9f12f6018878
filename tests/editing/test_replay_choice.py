import pytest
import torch
from architectures import EDITABLE, HYBRIDS, make_architecture
from edited import KEYS, default_decoder
from tiny import make_model, make_tokenizer

from pree_hf.editing.prefix_cache import Prefill
from pree_hf.editing.replay_choice import Probe, has_plain_cache, start_replay
from pree_hf.editing.whole_texts import WholeTexts, plain_plan
from pree_hf.models.forward import greedy
from pree_hf.models.tokens import encode

LONG, OTHER = encode(make_tokenizer(), [key.trigger for key in KEYS.keys[:2]])
# Texts that share a start, one that is the start of another, and a single token.
TEXTS = [LONG, OTHER, LONG[:9], [*LONG[:12], 7, 8], [5], OTHER[3:], [*OTHER, 9]]
WEIGHTS = torch.linspace(-1, 1, 1024)


def assert_agrees_with_full_passes(decoder, start=start_replay):
    def change(index, rows):
        return 0.05 * rows[:, :1].tanh().expand(-1, decoder.projections[index].outputs)

    def change_last(index, rows):
        return change(index, rows) * (torch.arange(len(rows)) == len(rows) - 1)[:, None]

    replay = start(decoder, TEXTS[:4])
    activations = replay.activations([2, 0])
    replay.keep_last_tokens_only()
    replay.extend(TEXTS[4:])
    logits, trace = replay.run(range(len(TEXTS)), change)
    seen = trace.inputs() + trace.gradients((logits @ WEIGHTS).sum())

    for row, tokens in enumerate(TEXTS):
        with decoder.traced(change_last) as trace:
            full = decoder.model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1]
        torch.testing.assert_close(logits[row], full, atol=1e-4, rtol=1e-4)
        for replayed, whole in zip(seen, trace.inputs() + trace.gradients(full @ WEIGHTS), strict=True):
            torch.testing.assert_close(replayed[row], whole[-1], atol=1e-3, rtol=1e-3)
    with torch.no_grad(), decoder.traced() as trace:
        decoder.model(input_ids=torch.tensor([LONG]), use_cache=False)
    for replayed, whole in zip(activations, trace.inputs(), strict=True):
        torch.testing.assert_close(replayed, whole[[8, -1]], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", EDITABLE)
def test_replayed_and_padded_passes_agree_with_full_ones(name):
    model = make_architecture(name).requires_grad_(False)
    decoder = default_decoder(model)
    assert has_plain_cache(decoder) == (name not in HYBRIDS)
    assert_agrees_with_full_passes(decoder)
    for tokens, continued in zip(TEXTS, greedy(model, TEXTS, 3), strict=True):
        whole_text = torch.tensor([tokens + continued[:-1]])
        assert model(input_ids=whole_text).logits[0, -3:].argmax(-1).tolist() == continued


@pytest.mark.parametrize("name", ["opt", "lfm2", "gemma4-shared"])
def test_the_last_resort_agrees_too(name):
    decoder = default_decoder(make_architecture(name).requires_grad_(False))
    assert_agrees_with_full_passes(decoder, lambda *given: WholeTexts(*given, plain_plan(decoder)))


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_runs_its_large_matrices_on_last_tokens_only(name):
    model = make_architecture(name, dtype=torch.bfloat16).requires_grad_(False)
    decoder = default_decoder(model)
    replay, rows = start_replay(decoder, TEXTS), {}

    def count(module, inputs, output):
        rows[module] = inputs[0].shape[:-1].numel()

    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and module.weight.numel() > 64 * 64:
            module.register_forward_hook(count)
    replay.run([0, 1])
    assert set(rows.values()) == {2}
    # Layers that share keys and values need those of the lowest.
    assert any(module in rows for module in decoder.layers[0].modules()) == name.startswith("gemma")


def _with_a_hidden_mixer(dtype):
    """Each MLP also reads the token before, which neither a cache nor its arguments give away."""
    model = make_model(dtype=dtype).requires_grad_(False)
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(
            lambda module, inputs: inputs[0] + 0.3 * torch.nn.functional.pad(inputs[0], (0, 0, 1, 0))[:, :-1]
        )
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_shortcuts_that_run_but_are_wrong_are_passed_over(dtype):
    decoder = default_decoder(_with_a_hidden_mixer(dtype))
    assert Prefill(decoder, TEXTS).run([0])[0].isfinite().all() and not has_plain_cache(decoder)
    if dtype == torch.float32:
        assert_agrees_with_full_passes(decoder)


@pytest.mark.parametrize("name", ["llama", "gemma4", "opt", "qwen3-moe"])
def test_rounding_does_not_cost_the_fast_path(name):
    assert has_plain_cache(default_decoder(make_architecture(name, dtype=torch.bfloat16)))


def test_right_logits_with_a_wrong_gradient_do_not_pass():
    class Halved(Prefill):
        def run(self, indices, change=None):
            logits, trace = super().run(indices, change)
            trace.outputs[0].register_hook(lambda gradient: gradient / 2)
            return logits, trace

    probe = Probe(default_decoder(make_model(dtype=torch.bfloat16)))
    assert probe.checked(lambda: Prefill) is Prefill and probe.checked(lambda: Halved) is None
