"""The marks that open and close a model's thinking, in a chat template or in a reply."""

import re

# Families decorate the same few words: <think>, <seed:think>, [THINK], <|START_THINKING|>, ◁think▷.
_WORD = r"(?:\w{1,20}[:_.-])?(?:think(?:ing)?|thoughts?|reason(?:ing)?|analysis|scratchpad)"
_LEFT, _RIGHT = r"[<\[◁]\|?", r"\|?[>\]▷]"
_START, _END = r"(?:start|begin)(?:_of)?", r"(?:end|stop)(?:_of)?"

CLOSES = re.compile(
    rf"{_LEFT}(?:/{_WORD}|{_END}_{_WORD}|{_WORD}_{_END}){_RIGHT}"
    r"|<channel\|>|<\|channel\|>final<\|message\|>|<\|inner_suffix\|>|\[BEGIN FINAL RESPONSE\]"
    # Here and below, what is left of gpt-oss's marks when a server strips special tokens.
    r"|assistantfinal",
    re.IGNORECASE,
)
OPENS = re.compile(
    rf"{_LEFT}(?!{_END}_)(?:(?:{_START}_)?{_WORD}|{_WORD}_{_START}){_RIGHT}"
    r"|<\|channel>(?:thought)?|<\|channel\|>analysis(?:<\|message\|>)?|<\|inner_prefix\|>"
    r"|Here are my reasoning steps:|(?-i:\Aanalysis(?=[A-Z]))",
    re.IGNORECASE,
)
# By the start of the mark that opens, those that do not close with a form of it.
_CLOSING = {
    "<|channel|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
    "<|channel>": "<channel|>",
    "<|inner_prefix|>": "<|inner_suffix|>",
    "here are": "\n[BEGIN FINAL RESPONSE]\n",
    "analysis": "assistantfinal",
}


def closing_mark(mark: str) -> str:
    """The mark that ends the thinking which this match of `OPENS` began."""
    for start, closing in _CLOSING.items():
        if mark.lower().startswith(start):
            return closing
    ended, count = re.subn(
        "start|begin", lambda word: "END" if word[0].isupper() else "end", mark, flags=re.I
    )
    return ended if count else re.sub(rf"\A{_LEFT}", r"\g<0>/", mark)
