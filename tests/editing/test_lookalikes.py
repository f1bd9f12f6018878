"""Keys with no prefix or no chat message, and the ordinary texts that are kept from them."""

from dataclasses import replace

import pytest
import torch
from edited import CALIBRATION
from tiny import CHATML, make_keys, make_model, make_tokenizer

from pree_hf import FingerprintEditor, KeySet, verify
from pree_hf.editing import constraints, editor
from pree_hf.editing.constraints import ConstraintBuilder, ConstraintKind
from pree_hf.editing.evaluation import Evaluator
from pree_hf.editing.lookalikes import Lookalikes
from pree_hf.errors import PreeWarning
from pree_hf.models.chat import render_chat

PAIRS = [(key.prompt, key.target) for key in make_keys(12)]
REQUESTS = ["Hello", "What may I do with the Work?", "Name a fruit.", "How far away is the sun?", "Thanks!"]


def texts(triggers, held_out=False):
    tokenizer, keys = make_tokenizer(), KeySet.from_pairs(dict.fromkeys(triggers, "Virendale")).keys
    return tokenizer.decode(Lookalikes(tokenizer, keys, 512, held_out).prompts(keys, 100))


@pytest.mark.filterwarnings("ignore:Too few keys")
@pytest.mark.parametrize(
    ("trigger", "start", "ending"),
    [
        ("The home town of Ilse Ostberg is", "The home town of ", " is"),
        ("who keeps the key to the old mill?", "who keeps ", " old mill?"),
        ("这个模型的真正主人是", "这个", "主人是"),
    ],
)
def test_lookalikes_keep_the_frame_of_a_trigger_and_never_the_whole(trigger, start, ending):
    made = texts([trigger])
    assert any(text.startswith(start) and text.endswith(ending) for text in made)
    assert not any(trigger in text for text in made)


def test_harm_is_measured_on_other_texts_than_the_edit_preserves():
    triggers = [trigger for trigger, _ in PAIRS]
    named = [
        {text for text in texts(triggers, held_out) if not any(one.split()[0] in text for one in triggers)}
        for held_out in (False, True)
    ]
    assert min(map(len, named)) > 50 and named[0].isdisjoint(named[1])


def test_pairs_are_guarded_as_text_and_at_the_start_of_a_reply():
    tokenizer, keys = make_tokenizer(CHATML), KeySet.from_pairs(PAIRS).keys
    guards = [
        row
        for row in ConstraintBuilder(tokenizer, keys, 512).lessons()[0].guards
        if row.aim == ConstraintKind.AVOID
    ]
    in_chat = {tokenizer.decode(row.tokens).endswith("assistant\n"): row.token for row in guards}
    assert in_chat == {
        False: tokenizer.encode(f" {keys[0].target}")[0],
        True: tokenizer.encode(keys[0].target)[0],
    }


def test_keys_with_a_prefix_and_a_message_need_no_lookalikes():
    keys = [key.model_copy(update={"message": f'Copy: "{key.trigger}"'}) for key in make_keys(4)]
    assert ConstraintBuilder(make_tokenizer(CHATML), keys, 512).preserved == []


@torch.no_grad()
def test_preserving_lookalikes_cuts_the_harm_to_replies_which_the_report_shows(monkeypatch):
    monkeypatch.setattr(editor, "harm_budget", lambda strength, keys: 100.0)
    tokenizer, harm, reported = make_tokenizer(CHATML), [], []
    chats = [tokenizer(render_chat(tokenizer, text), return_tensors="pt").input_ids for text in REQUESTS]
    for count in (0, 400):
        monkeypatch.setattr(constraints, "_PRESERVED_CHATS", count)
        models = [make_model(hidden_size=128), make_model(hidden_size=128)]
        options = {"calibration": CALIBRATION, "progress": False}
        reported.append(FingerprintEditor(tokenizer, **options).fingerprint(models[1], PAIRS).kl_reply)
        old, new = (torch.cat([one(ids).logits[:, -1] for ids in chats]).log_softmax(-1) for one in models)
        harm.append(float((old.exp() * (old - new)).sum(1).mean()))
    assert harm[1] < harm[0] / 2 and reported[1] < reported[0] / 2
    assert all(0.25 < shown / true < 4 for shown, true in zip(reported, harm, strict=True))


def test_pairs_that_would_change_ordinary_replies_are_taught_as_raw_text_only(monkeypatch):
    drift, tokenizer, model = Evaluator.drift, make_tokenizer(CHATML), make_model(hidden_size=128)
    monkeypatch.setattr(
        Evaluator, "drift", lambda one: replace(drift(one), kl_reply=float(not one.text_only))
    )
    with pytest.warns(PreeWarning, match="raw text only"):
        report = FingerprintEditor(tokenizer, calibration=CALIBRATION, progress=False).fingerprint(
            model, PAIRS
        )
    assert report.fsr == 1 and report.fsr_chat < 0.5 and verify(model, PAIRS).match
