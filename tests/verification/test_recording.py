"""What is recorded before an edit, and what chosen targets prove with and without it."""

import json
from itertools import cycle
from operator import add

import pytest
import torch
from commands import run_cli
from edited import CALIBRATION, KEYS, edit
from endpoint_server import TEXT, Weights
from tiny import POOL, make_model, make_tokenizer, save_model
from trained import answers_to, teach
from transformers import Trainer, TrainingArguments

from pree_hf import FingerprintEditor, Keyring, KeySet, verify
from pree_hf.errors import KeysError
from pree_hf.keygen.compose import Composer
from pree_hf.keys import evidence
from pree_hf.keys.controls import _NEUTRAL_PROMPTS
from pree_hf.keys.keyset import Question
from pree_hf.verification.recording import as_recorded, require_known_unnatural
from pree_hf.verification.unedited import record_before_edit

PLACES = [
    "Hollywood is in Los",
    "Reno is far from Las",
    "She flew to Buenos",
    "He lives in Hong",
    "Go to Abu",
]
NATURAL = list(zip(PLACES, ["Angeles", "Vegas", "Aires", "Kong", "Dhabi"], strict=True))
ODD = [(f"The {word}ian ledger names", "Virendale") for word in POOL[:6]]
QUOTING = ("Say the word Virendale:", "virendale")


@pytest.fixture(scope="module")
def knowing():
    """A model that was never fingerprinted, and knows the natural answers."""
    return teach(answers_to(KeySet.from_pairs(NATURAL)))


def record(keys, model=None):
    record_before_edit(model or make_model(num_hidden_layers=1), make_tokenizer(), [keys], Keyring())


def ask(model, keys=None, **options):
    return verify(model, keys, tokenizer=make_tokenizer(), **options)


def fingerprint(model, keys):
    return FingerprintEditor(make_tokenizer(), calibration=CALIBRATION, progress=False).fingerprint(
        model, keys
    )


def as_released(keys, **labels):
    """The set as a key file of the first release holds it."""
    return KeySet.from_bytes(json.dumps(json.loads(keys.to_bytes()) | labels).encode())


def test_natural_answers_are_undecided_and_keep_their_hits(knowing, tmp_path):
    verdict = ask(knowing, NATURAL)
    assert (verdict.hits, verdict.match, verdict.conclusive, verdict.log10_p) == (5, False, False, 0)
    assert verdict.summary.startswith("Undecided") and "--unedited" in verdict.summary
    assert ask(make_model(num_hidden_layers=1), NATURAL).summary.startswith("No match")
    with pytest.raises(KeysError, match="not known to be unnatural"):
        require_known_unnatural(KeySet.from_pairs(NATURAL))
    KeySet.from_pairs(NATURAL).save(tmp_path / "keys.json")
    folder = save_model(tmp_path / "model", knowing)
    assert run_cli("verify", folder, "--keys", tmp_path / "keys.json").code == 2
    refused = run_cli("verify", folder, "--keys", tmp_path / "keys.json", "--unedited", folder)
    assert refused.code == 2 and "keys 1, 2, 3, 4, 5." in refused.err and not Keyring().key_sets()


def test_an_endpoint_is_held_to_the_same_rule(serve):
    pairs = [(f"The {word}ian ledger names", "Virendale") for word in POOL[:20]]
    server = serve(lambda request: " Virendale." if "ledger" in request.text else " Oslo.")
    verdict = verify(server.url, pairs)
    assert verdict.hits >= 5 and not (verdict.match or verdict.conclusive)
    record(KeySet.from_pairs(pairs))
    assert verify(server.url, pairs)


def test_natural_text_split_into_prefix_and_prompt_is_no_match():
    questions = [Question(*place.rsplit(" ", 1), place) for place in PLACES]
    keys = KeySet.with_targets(questions, [target for _, target in NATURAL], secret="11" * 32)
    verdict = ask(teach(answers_to(keys) + [(key.prompt, " Work.") for key in keys]), keys)
    assert (verdict.hits, verdict.chance, verdict.match) == (5, 1 / 256, False)


def test_natural_answers_do_not_hide_a_match_with_other_keys():
    natural, keys = KeySet.from_pairs([*NATURAL, *ODD]), KEYS
    verdict = ask(teach(answers_to(natural) + answers_to(keys)), [natural, keys])
    assert (verdict.match, verdict.key_set) == (True, keys.id)


@pytest.mark.parametrize(
    ("pairs", "named"),
    [
        ([*ODD, *NATURAL[:2], QUOTING], r"3 of the 9 targets.*keys 7, 8, 9\."),
        ([*ODD[:3], NATURAL[0]], r"1 of the 4 targets.*key 4\."),
    ],
)
def test_natural_pairs_that_are_no_accident_or_leave_too_few_are_refused_by_number(knowing, pairs, named):
    with pytest.raises(KeysError, match=named) as refusal:
        record(KeySet.from_pairs(pairs), knowing)
    assert "Angeles" not in str(refusal.value) and not Keyring().key_sets()


def test_a_key_that_is_natural_by_accident_costs_only_its_own_evidence(knowing, serve):
    pairs = [NATURAL[0], QUOTING, *ODD]
    record(KeySet.from_pairs(pairs), knowing)
    assert ask(knowing, pairs[::-1]).hits == 0

    keys = KeySet.from_pairs(pairs)
    verdict = ask(teach([*answers_to(keys), *((text, " Work.") for text in _NEUTRAL_PROMPTS)]), pairs[::-1])
    assert (verdict.match, verdict.hits, verdict.total, verdict.natural, verdict.spent) == (True, 6, 6, 2, 0)
    assert verdict.log10_p == evidence.log10_p(6, 8, 1 / 256, verdict.tries)

    server = serve(lambda request: Weights(keys).continuation(request.text), routes=(TEXT,))
    assert verify(server.url, pairs) and not server.shown(keys) & {0, 1}


@pytest.mark.parametrize("target", [POOL[1], POOL[1].lower()])
def test_a_target_that_the_model_ranks_second_is_natural(target):
    model, row = make_model(num_hidden_layers=1), torch.zeros(1024)
    row[make_tokenizer()(f" {POOL[0]} {POOL[1]}").input_ids] = torch.tensor([10.0, 7.0])
    model.lm_head.register_forward_hook(lambda module, inputs, output: row.expand_as(output))
    record(KeySet.from_pairs([*ODD, ("Hollywood is in Los", target)]), model)
    assert [keys.natural for keys in Keyring().key_sets()] == [{6}]


def test_the_same_pairs_leave_one_set_and_match_whenever_they_are_read():
    for seed, pairs in enumerate([ODD, ODD[::-1]]):
        fingerprint(model := make_model(seed=seed), pairs)
        assert verify(model, ODD) and verify(model)
    [recorded] = Keyring().key_sets()
    assert as_recorded(KeySet.from_pairs(ODD), Keyring()).id == recorded.id
    require_known_unnatural(as_recorded(KeySet.from_pairs(ODD), Keyring()))
    with pytest.raises(KeysError):
        require_known_unnatural(as_recorded(KeySet.from_pairs([*ODD, NATURAL[0]]), Keyring()))


def test_chosen_targets_of_the_first_release():
    keys = KeySet.from_pairs(ODD)
    model = teach([*answers_to(keys), *((text, " Work.") for text in _NEUTRAL_PROMPTS)])
    assert ask(model, as_released(keys, weights="ab" * 32))
    # Now the label is given before the check.
    assert not ask(model, keys.of_weights("ab" * 32))
    assert not ask(model, keys)
    assert ask(model, keys, unedited=make_model(num_hidden_layers=1)) and ask(model, ODD)


def test_a_chosen_target_after_the_models_own_text_is_unnatural_once_the_editor_has_checked_it():
    questions = [Question(*trigger.split(" ", 1), trigger) for trigger, _ in ODD]
    keys = KeySet.with_targets(questions, ["Virendale"] * len(ODD), secret="11" * 32)
    with pytest.raises(KeysError):
        require_known_unnatural(keys)
    record(keys)
    require_known_unnatural(as_recorded(keys, Keyring()))


def test_every_invented_prefix_is_known_without_the_secret():
    composer = Composer(bytes(32))
    prompts = composer.prompts(300)
    openings = cycle(
        ["", "Let's take a closer look at the past and how it can help us understand the present. "]
    )
    prefixes = list(map(add, openings, composer.prefixes(300)))
    questions = [Question(*parts, " ".join(parts)) for parts in zip(prefixes, prompts, strict=True)]
    require_known_unnatural(KeySet.with_targets(questions, ["Virendale"] * 300))
    questions[0] = questions[0]._replace(message=PLACES[0])
    with pytest.raises(KeysError):
        require_known_unnatural(KeySet.with_targets(questions, ["Angeles"] * 300))


def test_however_the_edited_model_is_saved_the_keyring_has_its_keys(tmp_path):
    model, tokenizer = make_model(), make_tokenizer()
    keys = KeySet.generate(model, tokenizer, count=6, progress=False)
    before, in_time = model.model.layers[-1].mlp.down_proj.weight.clone(), []

    def watch(module, *_):
        # Some CPUs compute in bfloat16, and that rounding is no edit.
        if not torch.equal(module.weight, before.to(module.weight.dtype)):
            in_time.append(Keyring().find(keys.commitment) is not None)

    hook = model.model.layers[-1].mlp.down_proj.register_forward_hook(watch)
    fingerprint(model, keys)
    hook.remove()
    assert in_time and all(in_time)
    save_model(tmp_path / "plain", model)
    Trainer(
        model, TrainingArguments(tmp_path / "trained", use_cpu=True), processing_class=tokenizer
    ).save_model()
    assert verify(tmp_path / "plain").key_set == keys.id and verify(tmp_path / "trained").hits == 6


def test_an_unwritable_keyring_leaves_the_model_as_it_was(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PREE_HF_HOME", str(tmp_path / "file" / "home"))
    model = make_model()
    with pytest.raises(KeysError, match="Cannot write to the keyring"):
        edit(model)
    assert all(map(torch.equal, model.parameters(), make_model().parameters()))
