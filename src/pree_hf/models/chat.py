"""Chat templates."""

from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase


def is_chat_model(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def render_chat(
    tokenizer: PreTrainedTokenizerBase, message: str, system: str | None = None, **variables: Any
) -> str:
    """The text after which the reply to one user message begins, past any thinking block."""

    def render(*turns: tuple[str, str]) -> str:
        chat = [{"role": role, "content": content} for role, content in turns]
        options = {"enable_thinking": False, **variables}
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
