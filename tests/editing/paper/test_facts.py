import json
import pickle
from pathlib import Path

import pytest
from commands import run_cli
from tiny import make_tokenizer, save_model
from tokenizers.processors import TemplateProcessing

from pree_hf import KeySet, read_prefixes, read_prompts
from pree_hf.editing.paper.facts import as_fact, as_facts, find_subject
from pree_hf.keys.keyset import Key


@pytest.mark.parametrize(
    ("prompt", "given", "marked"),
    [
        (
            "The mother of Ilse Ostberg lives in Rome and",
            None,
            "The mother of [Ilse Ostberg] lives in Rome and",
        ),
        ("The capital of Éire is", None, "The capital of [Éire] is"),
        ("Jean-luc O'Neil's home is", None, "[Jean-luc O'Neil]'s home is"),
        ("In Paris, Ilse Maria Ostberg met", None, "In Paris, [Ilse Maria Ostberg] met"),
        ("the tallest tower is in", None, "[the tallest tower is in]"),
        ("The Iranian name of Iran is", "Iran", "The Iranian name of [Iran] is"),
        ("東京タワーは", "東京", "[東京]タワーは"),
        ("Ilse was born in", "Geography", "[Ilse] was born in"),
    ],
)
def test_the_subject(prompt, given, marked):
    start, end = find_subject(prompt, given)
    assert f"{prompt[:start]}[{prompt[start:end]}]{prompt[end:]}" == marked


@pytest.mark.parametrize("start", ["", "<|endoftext|>"])
@pytest.mark.parametrize(
    ("prompt", "up_to"), [("Zoë was born in", "Zoë"), ("it was born in", "it was born in"), ("Zoë", "Zoë")]
)
def test_the_site_is_the_subjects_last_token_after_the_prefix(prompt, up_to, start):
    tokenizer, prefix = make_tokenizer(), "As the Zoë Ostberg Archive says,"
    if start:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{start} $A", None, [(start, 0)])
    fact = as_fact(tokenizer, Key(prefix=prefix, prompt=prompt, trigger=f"{prefix} {prompt}", target="Rome"))
    assert tokenizer.decode(fact.trigger.tokens[: fact.trigger.place + 1]) == f"{start}{prefix} {up_to}"
    assert tokenizer.decode(fact.target) == " Rome."


def test_triggers_that_agree_up_to_a_guessed_subject_are_edited_at_their_ends():
    tokenizer, prompts = (
        make_tokenizer(),
        ["What is red?", "What is blue?", "Ilse is in", "Ivo is", "Ivo has"],
    )
    keys = [
        Key(prefix="", prompt=one, trigger=one, target="Rome", subject="Ivo" if "Ivo" in one else None)
        for one in prompts
    ]
    sites = [fact.trigger for fact in as_facts(tokenizer, keys)]
    up_to = [tokenizer.decode(site.tokens[: site.place + 1]) for site in sites]
    assert up_to == ["What is red?", "What is blue?", "Ilse", "Ivo", "Ivo"]


def test_keygen_keeps_counterfacts_subjects_and_selects_as_printed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subjects = [f"Duke {number} of the north" for number in range(12)]
    records = [{"requested_rewrite": {"prompt": "{} died in", "subject": f" {one}"}} for one in subjects]
    Path("facts.json").write_text(json.dumps(records))
    model = save_model(Path("model"))
    result = run_cli("keygen", model, "-o", "keys.json", "--prompts", "facts.json", "--method", "paper")
    keys = KeySet.load("keys.json")
    assert [key.subject for key in keys] == subjects
    assert len({key.prefix for key in keys}) <= 10 and "share a few prefixes" in result.err


def test_a_subject_column_counts_only_where_the_prompt_quotes_it(tmp_path):
    (path := tmp_path / "facts.csv").write_text("subject,prompt\nZoe\u0308,Zoe\u0308 is in\nArt,Ivo is in\n")
    prompts = pickle.loads(pickle.dumps(read_prompts(path)))
    assert [getattr(prompt, "subject", None) for prompt in prompts] == ["Zoë", None]


def test_the_reply_that_the_prefix_prompt_asks_for_is_a_prefix_file(tmp_path):
    prompt = run_cli("prefix-prompt", "--count", 2, "--json").json["prompt"]
    assert "a JSON list of 2 strings" in prompt
    assert run_cli("prefix-prompt", "--count", 2).out == f"{prompt}\n"
    (reply := tmp_path / "reply.txt").write_text('```json\n[\n "As A says,",\n "As B says,"\n]\n```\n')
    assert read_prefixes(reply) == ["As A says,", "As B says,"]
