"""GGUF suspects, in llama.cpp and in transformers."""

import os
import signal
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import torch
from gguf import RopeScalingType
from gguf_writer import write_gguf
from tiny import CHATML, make_keys, make_model, make_own_pool_keys, make_tokenizer
from trained import answers_to, teach

from pree_hf import check_claim, claim, verify
from pree_hf.errors import ModelError
from pree_hf.keyring.store import Keyring
from pree_hf.keys.crypto import Identity
from pree_hf.models import offload
from pree_hf.models.chat import render_chat
from pree_hf.suspects.base import SuspectOptions
from pree_hf.suspects.local import untrusted, untrusted_tokenizer
from pree_hf.suspects.local.gguf import opening, runner, unpacked
from pree_hf.suspects.local.gguf.tokenizer import build_tokenizer
from pree_hf.suspects.local.model import LocalSuspect
from pree_hf.suspects.local.owner_tokens import token_ids_of
from pree_hf.suspects.local.runner import TorchRunner
from pree_hf.suspects.resolve import find_suspects

needs_binding = pytest.mark.skipif(not opening.has_binding(), reason="llama-cpp-python is not installed")


@pytest.fixture
def without_binding(monkeypatch):
    monkeypatch.setattr(opening, "has_binding", lambda: False)


@pytest.fixture(params=[pytest.param("llama.cpp", marks=needs_binding), "transformers"])
def either(request, monkeypatch):
    if request.param == "transformers":
        request.getfixturevalue("without_binding")
    else:
        monkeypatch.setattr(unpacked, "_open", lambda *given: pytest.fail(given[-1]))


@pytest.fixture
def write(marked, tmp_path):
    def written(model=marked, template=None, **options):
        return write_gguf(tmp_path / "m.gguf", model, make_tokenizer(template), **options)

    return written


@contextmanager
def opened(path):
    with find_suspects(path, SuspectOptions(), False)[0].context as suspect:
        yield suspect


def child():
    [found] = (one for one in psutil.Process().children() if runner.__package__ in " ".join(one.cmdline()))
    return found


@needs_binding
def test_llama_cpp_computes_what_transformers_does(write, marked):
    tokenizer, keys = make_tokenizer(CHATML), make_own_pool_keys(20)
    original = LocalSuspect(marked, tokenizer)
    with opened(write(template=CHATML)) as suspect:
        assert suspect.renderings == ("text", "chat", "plain", "ranked")
        for rendering in original.renderings:
            assert suspect.questions(keys, rendering) == original.questions(keys, rendering)
        np.testing.assert_allclose(suspect.logits(keys, "text"), original.logits(keys, "text"), atol=0.05)
        tokens = original.questions(keys, "text")[0]
        assert suspect.model.loss(tokens) == pytest.approx(TorchRunner(marked).loss(tokens), abs=0.02)

        # Sequences that end at different steps, in two batches.
        def finished(index, tokens):
            return len(tokens) > index % 3

        taught = 2 * original.questions(make_keys(), "text")
        assert suspect.model.greedy(taught, 2, finished) == TorchRunner(marked).greedy(taught, 2, finished)


@needs_binding
def test_a_chat_with_a_system_prompt_longer_than_the_usual_cache(write, marked, keys):
    template = "{{ 'a b ' * 1100 }}" + CHATML
    marked.config.max_position_embeddings = 4096
    with opened(write(template=template)) as suspect:
        chats = suspect.questions(keys, "chat")[:2]
        assert len(chats[0]) > runner.USUAL_CELLS
        found, expected = (
            one.next_logits(chats, lambda _, row: row) for one in (suspect.model, TorchRunner(marked))
        )
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0)


@needs_binding
def test_an_architecture_that_transformers_lacks_is_verified_and_claimed(write, tmp_path):
    owner = Identity.generate()
    keys, tokenizer = make_keys(24, public_key=owner.public_key), make_tokenizer(CHATML)
    Keyring().import_identities([owner])
    Keyring().add(keys)
    chats = [(render_chat(tokenizer, trigger), answer.strip()) for trigger, answer in answers_to(keys)]

    def as_granite(writer):
        writer.add_logit_scale(1.0)
        writer.add_residual_scale(1.0)
        writer.add_embedding_scale(1.0)
        writer.add_attention_scale(16**-0.5)

    path = write(teach(chats), CHATML, architecture="granite", amend=as_granite)
    verdict = verify(path)
    assert (verdict.hits, verdict.rendering) == (24, "chat")
    assert claim(path, tmp_path / "claim.json") and check_claim(tmp_path / "claim.json", path)


def test_a_split_model_is_asked_by_any_part(either, hub, write, keys, tmp_path):
    write(tensors_per_part=8)
    parts = sorted(tmp_path.glob("m-*-of-00003.gguf"))
    hub.seed("thief/m", {f"F16/{part.name}": part.read_bytes() for part in parts} | {"mmproj.gguf": b"?"})
    assert verify("thief/m", keys).hits == verify(parts[1], keys).hits == 12


def test_a_split_model_with_a_part_truncated_or_missing(without_binding, write, keys):
    first = write(tensors_per_part=8)
    os.truncate(first, first.stat().st_size - 64)
    with pytest.raises(ModelError, match=r"00001-of-00003\.gguf.* is damaged"):
        verify(first, keys)
    first.with_name("m-00003-of-00003.gguf").unlink()
    with pytest.raises(ModelError, match="no file 'm-00003"):
        verify(first, keys)


def test_llama_3s_rope_scaling_is_applied(either, write, marked):
    divisors, keys = torch.linspace(1, 8, 8), make_own_pool_keys(2)
    path = write(amend=lambda writer: writer.add_tensor("rope_freqs.weight", divisors.numpy()))
    marked.model.rotary_emb.inv_freq /= divisors
    with opened(path) as suspect:
        expected = LocalSuspect(marked, make_tokenizer()).logits(keys, "text")
        np.testing.assert_allclose(suspect.logits(keys, "text"), expected, atol=0.05)


def scale_linearly(writer):
    writer.add_rope_scaling_type(RopeScalingType.LINEAR)
    writer.add_rope_scaling_factor(8.0)


def test_a_miss_without_the_files_rope_scaling_decides_nothing(without_binding, write, keys):
    with pytest.raises(ModelError, match=r"drops its RoPE scaling.*pree-hf\[gguf\]"):
        verify(write(make_model(num_hidden_layers=1), amend=scale_linearly), keys)


@needs_binding
def test_llama_cpp_can_tell_no_match_or_gibberish(write, keys, monkeypatch):
    path = write(make_model(num_hidden_layers=1), amend=scale_linearly)
    verdict = verify(path, keys)
    assert verdict.conclusive and not verdict.match
    monkeypatch.setattr(untrusted, "_FLUENT_FROM", 1000)
    with pytest.raises(ModelError, match="gibberish"):
        verify(path, keys)


def test_what_transformers_cannot_run_is_not_downloaded(without_binding, hub, write, keys, monkeypatch):
    hub.seed("thief/new", {"m.gguf": write(architecture="smollm3").read_bytes()})
    hub.seed("thief/large", {"m.gguf": write().read_bytes()})
    with pytest.raises(ModelError, match=r"'smollm3'.*pip install 'pree-hf\[gguf\]'"):
        verify("thief/new", keys)
    monkeypatch.setattr(unpacked, "free_main_memory", lambda: 1000)
    with pytest.raises(ModelError, match=r"more than is free.*pip install 'pree-hf\[gguf\]'"):
        verify("thief/large", keys)
    assert all(
        "range" in one.headers for one in hub.requests if one.method == "GET" and "/resolve/" in one.path
    )


def test_half_precision_where_memory_is_short(without_binding, write, marked, keys, monkeypatch):
    for module in (unpacked, offload):
        monkeypatch.setattr(module, "free_main_memory", lambda: 3 * marked.num_parameters())
    with opened(write()) as suspect:
        assert suspect.model.dtype == torch.bfloat16 and all(suspect.hits(keys, "text"))


@needs_binding
def test_what_llama_cpp_declines_is_left_to_transformers(write, keys):
    assert verify(write(amend=lambda writer: writer.add_tensor("extra", np.ones(32, "f"))), keys).hits == 12
    with pytest.raises(
        ModelError, match=r"transformers cannot run.*llama.cpp cannot run.*unknown model arch"
    ):
        verify(write(architecture="novel"), keys)


@needs_binding
def test_a_file_that_aborts_llama_cpp_is_an_error_and_prints_nothing(write, keys, capfd):
    with pytest.raises(ModelError, match=r"llama\.cpp crashed"):
        verify(write(amend=lambda writer: writer.add_expert_used_count(2)), keys)
    assert capfd.readouterr() == ("", "")


@needs_binding
@pytest.mark.parametrize(("how", "fault"), [(signal.SIGSEGV, "crashed"), (signal.SIGSTOP, "took too long")])
def test_a_crash_or_a_hang_while_answering_is_no_miss(write, keys, monkeypatch, how, fault):
    with opened(write()) as suspect:
        (process := child()).send_signal(how)
        monkeypatch.setattr(runner, "_SECONDS", 0.2 if how == signal.SIGSTOP else 60)
        for rendering in ("text", "plain"):
            with pytest.raises(ModelError, match=fault):
                suspect.ask(keys, rendering)
    assert not process.is_running()


@needs_binding
def test_output_that_is_not_a_number(write, marked, keys):
    marked.model.norm.weight.data[0] = float("nan")
    with pytest.raises(ModelError, match=r"NaN|crashed"):
        verify(write(), keys)


@needs_binding
def test_a_template_without_end_neither_hangs_nor_clears(write, keys, monkeypatch):
    monkeypatch.setattr(untrusted_tokenizer, "_TEMPLATE_SECONDS", 0.3)
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with pytest.raises(ModelError, match="chat template"):
        verify(write(make_model(num_hidden_layers=1), endless), keys)


@needs_binding
def test_a_scrambled_vocabulary_is_asked_by_the_owners_token_ids(write, marked, keys):
    keys = keys.with_token_ids(token_ids_of(LocalSuspect(marked, make_tokenizer()), keys))
    path = write(amend=lambda writer: writer.kv_data[0]["tokenizer.ggml.tokens"].value.reverse())
    verdict = verify(path, keys)
    assert (verdict.hits, verdict.rendering) == (12, "owner_text")


def test_a_sentencepiece_vocabulary_is_merged_by_its_scores():
    tokens = ["<unk>", "<s>", "<0xC3>", "<0xA9>", "\u2581", "a", "b", "c", "ab", "bc", "\u2581a"]
    own = {"model": "llama", "tokens": tokens, "token_type": (2, 3), "bos_token_id": 1}
    own["scores"] = (0,) * 8 + (-3, -1, -2)
    tokenizer = build_tokenizer({f"tokenizer.ggml.{name}": value for name, value in own.items()}, True)
    ids = tokenizer("abc\xe9").input_ids
    assert ids == [1, 10, 9, 2, 3] and tokenizer.decode(ids) == "<s> abc\xe9"


def test_a_vocabulary_cannot_give_merges_without_end(monkeypatch):
    monkeypatch.setattr("pree_hf.suspects.local.gguf.tokenizer._MOST_MERGES", 1000)
    settings = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a" * n for n in range(1, 65)]}
    with pytest.raises(ModelError, match="more merges"):
        build_tokenizer(settings, False)
