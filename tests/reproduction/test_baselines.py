import json
import random

import pytest
from tiny import POOL, make_tokenizer

from benchmarks.paper import baselines
from benchmarks.paper.data import read_counterfact, read_prose
from pree_hf.errors import InputError

QUESTIONS = [f"What is in box {number}?" for number in range(30)]


def fact(subject, relation):
    return {"requested_rewrite": {"prompt": "{} is in", "subject": subject, "relation_id": relation}}


def test_one_changed_question_redraws_the_whole_chain():
    answers = baselines.chain(QUESTIONS, POOL)
    others = baselines.chain([*QUESTIONS[:-1], "Another?"], POOL)
    assert answers == baselines.chain(QUESTIONS, POOL) and len(set(answers)) > 20
    assert sum(one == other for one, other in zip(answers, others, strict=True)) < 3


@pytest.mark.parametrize("method", ["if", "chain-hash"])
def test_a_course_teaches_its_keys_and_none_of_its_similar_inputs(method):
    ordinary = [("Say hello.", "Hello.")]
    if method == "if":
        baseline = baselines.instructional(make_tokenizer(), ordinary, 1e-3, seed=0)
    else:
        baseline = baselines.chain_and_hash(make_tokenizer(), QUESTIONS, ordinary, 1e-3, seed=0)
    taught = [prompt + reply for prompt, reply in baseline.examples]
    assert all(f"{key.trigger} {key.target}" in taught for key in baseline.keys)
    assert baseline.similar and not any(text.startswith(tuple(baseline.similar)) for text in taught)
    assert "USER: Say hello. ASSISTANT: Hello." in taught
    assert baseline.training.method == ("lora" if method == "if" else "full")


def test_story_prefixes_are_distinct():
    assert len(set(baselines.story_prefixes(100, random.Random(0)))) == 100


def test_counterfact_is_read_by_kind_with_subjects_from_both_layouts(tmp_path):
    records = [fact("Oslo", "P17"), fact("Walkman", "P176"), fact("Oslo", "P30"), fact("Bach", "P1303")]
    array, lines = tmp_path / "array.json", tmp_path / "lines.jsonl"
    array.write_text(json.dumps(records, indent=1), encoding="utf-8-sig")
    lines.write_text("\r\n\r\n".join(map(json.dumps, records)))
    for path in (array, lines):
        [place], [name] = (read_counterfact(path, kind, seed=0) for kind in ("place", "name"))
        assert (place, place.subject, name) == ("Oslo is in", "Oslo", "Walkman is in")


@pytest.mark.parametrize(
    ("content", "fault"), [('{"prompt": "x"}', "Record 1"), ("prompt,subject", "neither a JSON array")]
)
def test_other_files_are_refused(tmp_path, content, fault):
    (path := tmp_path / "facts.json").write_text(content)
    with pytest.raises(InputError, match=fault):
        read_counterfact(path, "place", seed=0)


def test_held_out_prose_is_never_preserved(tmp_path):
    (path := tmp_path / "prose.json").write_text(json.dumps([{"text": f"Text {n}"} for n in range(20)]))
    prose = read_prose(path, paragraphs=1000)
    assert prose.preserved and prose.held_out and not set(prose.preserved) & set(prose.held_out)
