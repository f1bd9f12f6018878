"""Chat templates."""

from datetime import datetime, timedelta
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase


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
        options["strftime_now"] = (datetime(2027, 1, 1) + timedelta(days=401 * day % 3650)).strftime

    def render(*turns: tuple[str, str]) -> str:
        chat = [{"role": role, "content": content} for role, content in turns]
        return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **options)

    if system is None:
        text = render(("user", message))
    else:
        try:
            text = render(("system", system), ("user", message))
        except TemplateError:
            # Servers fold the system prompt into the message for templates that have no such role.
            text = render(("user", f"{system}\n\n{message}"))
    return text + "\n</think>\n\n" if text.rstrip().endswith("<think>") else text


def encode_chats(tokenizer: PreTrainedTokenizerBase, rendered: list[str]) -> list[list[int]]:
    """Tokenise rendered chats, which already hold their special tokens."""
    return tokenizer(rendered, add_special_tokens=False, verbose=False)["input_ids"] if rendered else []
