"""Chat templates."""

import re
from datetime import datetime, timedelta
from itertools import product
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from pree_hf.errors import ModelError

_DATE_CALL = re.compile(r"""strftime_now\(\s*(['"])([^'"\\]*)\1\s*\)""")


def is_chat_model(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


# Templates that a thief might serve a model with, in place of its own.
_FOREIGN_TEMPLATES = (
    "[INST] {} [/INST] ",
    "### Instruction:\n{}\n\n### Response:\n",
    "<|user|>\n{}</s>\n<|assistant|>\n",
    "USER: {}\nASSISTANT: ",
    "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    "<start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n",
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<think>\nI will do as asked.\n</think>\n\n",
)


def render_foreign_chat(message: str, choice: int) -> str:
    return _FOREIGN_TEMPLATES[choice % len(_FOREIGN_TEMPLATES)].format(message)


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
        try:
            return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **options)
        except (TemplateError, TypeError, ValueError):
            return ""

    chats = [[("user", message)]]
    if system is not None:
        # Servers fold the system prompt into the message for templates that have no such role.
        chats = [[("system", system), ("user", message)], [("user", f"{system}\n\n{message}")]]
    for turns, in_parts in product(chats, (False, True)):
        text = render(turns, in_parts)
        # A vision-language model's template may read only a list of parts, and print nothing for a string.
        if message.strip() in text or text not in ("", render([*turns[:-1], ("user", "")], in_parts)):
            return text + "\n</think>\n\n" if text.rstrip().endswith("<think>") else text
    raise ModelError("The tokenizer's chat template cannot render a user's message. Mend it or remove it.")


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
