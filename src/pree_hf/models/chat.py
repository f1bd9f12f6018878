"""Chat templates."""

import re
from datetime import datetime, timedelta
from itertools import product
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from transformers.integrations.mistral.constants import is_tekken_vocab_filename
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from pree_hf.errors import ModelError
from pree_hf.models import thinking

# Digits, which no filter of a template changes. They show where it puts a message and a reply.
_MESSAGE, _REPLY = "70215834", "96348107"
_DATE_CALL = re.compile(r"""strftime_now\(\s*(['"])([^'"\\]*)\1\s*\)""")

_TEKKEN_FILES: WeakKeyDictionary[PreTrainedTokenizerBase, Path] = WeakKeyDictionary()


def is_chat_model(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


# Templates that a thief might serve a model with, in place of its own.
FOREIGN_TEMPLATES = (
    "[INST] {} [/INST] ",
    "### Instruction:\n{}\n\n### Response:\n",
    "<|user|>\n{}</s>\n<|assistant|>\n",
    "USER: {}\nASSISTANT: ",
    "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    "<start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n",
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<think>\nI will do as asked.\n</think>\n\n",
)


def render_chat(
    tokenizer: PreTrainedTokenizerBase, message: str, system: str | None = None, day: int | None = None
) -> str:
    """The text after which the reply to one user message begins, past any thinking block.

    A template that prints the date prints today's, or else a fixed one for each number given as `day`.
    """
    options: dict[str, Any] = {"enable_thinking": False}
    if day is not None:
        options |= _on_date(tokenizer, datetime(2027, 1, 1) + timedelta(days=401 * day % 3650))

    def render(turns: list[tuple[str, str]], in_parts: bool) -> str:
        chat = [
            {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
            for role, text in turns
        ]
        asks = turns[-1][0] == "user"
        try:
            return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=asks, **options)
        except (TemplateError, TypeError, ValueError, LookupError):
            return ""

    def asking(text: str, folded: bool) -> list[tuple[str, str]]:
        if system is None:
            return [("user", text)]
        # Servers fold the system prompt into the message for templates that have no such role.
        return [("user", f"{system}\n\n{text}")] if folded else [("system", system), ("user", text)]

    # A vision-language model's template may read only a list of parts, and drop a string without a word.
    for folded, in_parts in product((False, True), repeat=2):
        trial = asking(_MESSAGE, folded)
        if _MESSAGE in (asked := render(trial, in_parts)):
            answered = render([*trial, ("assistant", _REPLY)], in_parts)
            if text := render(asking(message, folded), in_parts):
                return text + _up_to_reply(asked, answered)
    raise ModelError("The tokenizer's chat template cannot render a user's message. Mend it or remove it.")


def _up_to_reply(asked: str, answered: str) -> str:
    """What a model writes between its generation prompt and its reply proper, if it does not think."""
    prompt = asked.rpartition(_MESSAGE)[2]
    header, found, _ = answered.rpartition(_MESSAGE)[2].partition(_REPLY)
    # The template's own record of a reply shows the rest of a header, such as the name of a channel.
    rest = header[len(prompt) :] if found and header.startswith(prompt) else ""
    # A space belongs to the reply's first token.
    rest = rest.rstrip(" ") if rest.strip() else ""
    opened = thinking.OPENS.findall(thinking.CLOSES.split(prompt + rest)[-1])
    if not opened:
        return rest
    # The families that use <think> put it on a line of its own.
    closing = thinking.closing_mark(opened[-1])
    return rest + (f"\n{closing}\n\n" if opened[-1] == "<think>" else closing)


def _on_date(tokenizer: PreTrainedTokenizerBase, date: datetime) -> dict[str, Any]:
    """A template can be given data but no function, so its calls for the date become look-ups."""
    try:
        template = tokenizer.get_chat_template()
    except ValueError:
        return {}
    dates = {form: date.strftime(form) for _, form in _DATE_CALL.findall(template)}
    return {"chat_template": _DATE_CALL.sub(r"fixed_dates[\1\2\1]", template), "fixed_dates": dates}


def encode_chats(tokenizer: PreTrainedTokenizerBase, rendered: list[str]) -> list[list[int]]:
    """Tokenise rendered chats, which already hold their special tokens."""
    return tokenizer(rendered, add_special_tokens=False, verbose=False)["input_ids"] if rendered else []


def with_template(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """In place of Mistral's, which renders chats in code and so looks like a base model's, its equal."""
    # Only that class keeps this, and importing it by name takes mistral-common.
    path = getattr(tokenizer, "_tokenizer_path", None)
    if path is None or not is_tekken_vocab_filename(path.name):
        return tokenizer
    # Without one here, it is read from a file beside the vocabulary, or generated by mistral-common.
    template = get_tokenizer_config(path.parent).get("chat_template")
    converted = convert_tekken_tokenizer(str(path), template if isinstance(template, str) else None)
    converted.add_bos_token = True
    _TEKKEN_FILES[converted] = path
    return converted


def tekken_behind(tokenizer: PreTrainedTokenizerBase) -> Path | None:
    """The file of a tokenizer that `with_template` made."""
    return _TEKKEN_FILES.get(tokenizer)
