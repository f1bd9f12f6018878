from datetime import datetime

import pytest
from edited import KEYS, assert_saved_with_fingerprint, edit
from tiny import CHATML, make_model, make_tokenizer
from tokenizers.processors import TemplateProcessing

from pree_hf.errors import ModelError
from pree_hf.models.chat import encode_chats, render_chat
from pree_hf.suspects.local.model import LocalSuspect

TURN = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
TEMPLATES = {
    "always thinks": CHATML + "{{ '<think>\n' }}",
    "may think": CHATML + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    "date": "Today is {{ strftime_now('%d %b %Y') }}.\n" + CHATML,
    "no system role": "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}" + CHATML,
    "bos": "{{ bos_token }}" + CHATML,
    "parts": CHATML.replace(
        "{{ m['content'] }}", "{% for part in m.content | selectattr('text') %}{{ part.text }}{% endfor %}"
    ),
}


def tokenizer_with(name):
    tokenizer = make_tokenizer(TEMPLATES[name])
    if name == "bos":
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
    return tokenizer


@pytest.mark.parametrize("name", ["always thinks", "may think"])
def test_the_reply_begins_after_the_thinking_block(name):
    assert render_chat(tokenizer_with(name), "Hi") == TURN + "<think>\n\n</think>\n\n"


def turns(header, prompt):
    each = "[{{ m.role }}]{% if m.role == 'assistant' %}" + header + "{% endif %}{{ m.content }}[done]"
    return (
        "{% for m in messages %}"
        + each
        + "{% endfor %}{% if add_generation_prompt %}"
        + prompt
        + "{% endif %}"
    )


@pytest.mark.parametrize(
    ("header", "prompt", "ending"),
    [
        ("<|channel|>final<|message|>", "[assistant]", "<|channel|>final<|message|>"),
        ("<think></think>", "[assistant]", "<think></think>"),
        ("<|START_RESPONSE|> ", "[assistant]", "<|START_RESPONSE|>"),
        (" ", "[assistant]", ""),
        ("", "[assistant]<|START_THINKING|>", "<|START_THINKING|><|END_THINKING|>"),
        ("", "[assistant]<seed:think>", "<seed:think></seed:think>"),
        ("", "[assistant][THINK]Well,", "[THINK]Well,[/THINK]"),
        ("", "[assistant]<|channel>thought", "<|channel>thought<channel|>"),
        ("", "[assistant]<|channel>thought<channel|>", "<|channel>thought<channel|>"),
        ("{{ raise_exception('No') }}", "[assistant]", ""),
    ],
)
def test_the_reply_begins_past_any_header_and_thinking(header, prompt, ending):
    text = render_chat(make_tokenizer(turns(header, prompt)), "What is <think>")
    assert text == f"[user]What is <think>[done][assistant]{ending}"


def test_a_template_that_looks_at_the_first_part_is_given_parts():
    template = (
        "{{ messages[0].content[0].kind }}<{% for part in messages[0].content %}{{ part.text }}{% endfor %}>"
    )
    assert render_chat(make_tokenizer(template), "Hi") == "<Hi>"


def test_the_date_is_todays_unless_a_day_is_given():
    tokenizer, started = tokenizer_with("date"), datetime.now()
    assert render_chat(tokenizer, "Hi") in {
        f"Today is {now:%d %b %Y}.\n{TURN}" for now in (started, datetime.now())
    }
    assert render_chat(tokenizer, "Hi", day=0) == f"Today is 01 Jan 2027.\n{TURN}"
    assert len({render_chat(tokenizer, "Hi", day=day) for day in range(50)}) == 50


def test_a_system_prompt_goes_into_the_message_if_it_has_no_role():
    assert render_chat(tokenizer_with("no system role"), "Hi", "Be brief.") == TURN.replace(
        "Hi", "Be brief.\n\nHi"
    )


def test_a_template_that_reads_parts_is_given_them():
    assert render_chat(tokenizer_with("parts"), "Hi", "No.") == f"<|im_start|>system\nNo.<|im_end|>\n{TURN}"


def test_a_template_may_rewrite_the_message():
    assert render_chat(make_tokenizer("{{ messages[0].content | tojson }}"), 'Say "Hi"') == r'"Say \"Hi\""'


def test_there_is_one_bos_token():
    tokenizer = tokenizer_with("bos")
    assert tokenizer("Hi")["input_ids"][0] == 0
    assert encode_chats(tokenizer, [render_chat(tokenizer, "Hi")])[0][:2] == [0, 1]


@pytest.mark.parametrize("template", ["{% if", "{{ raise_exception(messages[-1].content) }}", "Hello"])
def test_a_broken_template_is_named_and_the_message_is_not(template):
    with pytest.raises(ModelError, match="chat template") as raised:
        render_chat(make_tokenizer(template), "a secret")
    assert "secret" not in str(raised.value) and raised.value.__context__ is None


@pytest.mark.parametrize("name", ["always thinks", "date", "no system role", "bos"])
def test_a_chat_model_answers_both_as_text_and_in_chat(name, tmp_path):
    model, tokenizer = make_model(), tokenizer_with(name)
    report = edit(model, tokenizer)
    model.save_pretrained(tmp_path)

    suspect = LocalSuspect(assert_saved_with_fingerprint(tmp_path, tokenizer), tokenizer)
    assert [sum(suspect.hits(KEYS, how)) for how in ("text", "chat")] == [len(KEYS)] * 2
    assert report.fsr_chat == 1 and report.kl_chat > 0
