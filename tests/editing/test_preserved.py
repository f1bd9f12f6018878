import torch
from edited import CALIBRATION
from tiny import CHATML, make_keys, make_model, make_tokenizer

from pree_hf import FingerprintEditor
from pree_hf.models.chat import render_chat

PAIRS = [(key.prompt, key.target) for key in make_keys(12)]
REQUESTS = ["Hello", "What may I do with the Work?", "Name a fruit.", "How far away is the sun?", "Thanks!"]


@torch.no_grad()
def test_preserving_lookalikes_cuts_the_harm_to_replies_which_the_report_shows(configure):
    configure(budget={"kl": 100.0})
    tokenizer, harm, reported = make_tokenizer(CHATML), [], []
    chats = [tokenizer(render_chat(tokenizer, text), return_tensors="pt").input_ids for text in REQUESTS]
    for count in (0, 400):
        configure(preservation={"lookalike_chats": count})
        models = [make_model(hidden_size=128), make_model(hidden_size=128)]
        options = {"calibration": CALIBRATION, "progress": False}
        reported.append(FingerprintEditor(tokenizer, **options).fingerprint(models[1], PAIRS).kl_reply)
        old, new = (torch.cat([one(ids).logits[:, -1] for ids in chats]).log_softmax(-1) for one in models)
        harm.append(float((old.exp() * (old - new)).sum(1).mean()))
    assert harm[1] < harm[0] / 2 and reported[1] < reported[0] / 2
    assert all(0.25 < shown / true < 4 for shown, true in zip(reported, harm, strict=True))
