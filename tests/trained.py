"""Suspects for the tests of verification. They are trained, so that these tests do not lean on the editor."""

import json

import torch
from tiny import make_model, make_tokenizer


def teach(pairs, model=None, tokenizer=None):
    """Train until the model continues each text with its answer."""
    model, tokenizer = model or make_model(num_hidden_layers=2), tokenizer or make_tokenizer()
    rows = [(tokenizer(text).input_ids, tokenizer(answer).input_ids) for text, answer in pairs]
    width = max(len(text + answer) for text, answer in rows)
    ids = torch.tensor([(text + answer + [0] * width)[:width] for text, answer in rows])
    labels = torch.tensor([([-100] * len(text) + answer + [-100] * width)[:width] for text, answer in rows])
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=0.01)
    for _ in range(400):
        loss = model(input_ids=ids, labels=labels).loss
        if loss < 0.02:
            return model
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    raise AssertionError("the model did not learn its answers")


def answers_to(keys):
    return [(key.trigger, f" {key.target}.") for key in keys.keys]


def change(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
