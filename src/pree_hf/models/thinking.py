"""The marks that open and close a model's thinking, in a chat template or in a reply."""

import re

# Families decorate the same few words: <think>, <seed:think>, [THINK], <|START_THINKING|>, ◁think▷.
_WORD = r"(?:\w{1,20}[:_.-])?(?:think(?:ing)?|thoughts?|reason(?:ing)?|analysis|scratchpad)"
_LEFT, _RIGHT = r"[<\[◁]\|?", r"\|?[>\]▷]"
_START, _END = r"(?:start|begin)(?:_of)?", r"(?:end|stop)(?:_of)?"

CLOSES = re.compile(
    rf"{_LEFT}(?:/{_WORD}|{_END}_{_WORD}|{_WORD}_{_END}){_RIGHT}"
    r"|<channel\|>|<\|channel\|>final<\|message\|>",
    re.IGNORECASE,
)
OPENS = re.compile(
    rf"{_LEFT}(?!{_END}_)(?:(?:{_START}_)?{_WORD}|{_WORD}_{_START}){_RIGHT}"
    r"|<\|channel>(?:thought)?|<\|channel\|>analysis(?:<\|message\|>)?",
    re.IGNORECASE,
)


def closing_mark(opening: str) -> str:
    """The mark that ends the thinking which this match of `OPENS` began."""
    if opening.startswith("<|channel|>"):
        return "<|end|><|start|>assistant<|channel|>final<|message|>"
    if opening.startswith("<|channel>"):
        return "<channel|>"
    ended, count = re.subn(
        "start|begin", lambda word: "END" if word[0].isupper() else "end", opening, flags=re.I
    )
    return ended if count else re.sub(rf"\A{_LEFT}", r"\g<0>/", opening)
