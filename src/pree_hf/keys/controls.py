"""Questions without their secret part, which show whether a chosen target is given anyway."""

from pree_hf.keys.keyset import Key

# Controls for keys that have no prefix to leave out.
_NEUTRAL_PROMPTS = (
    "The next item on the list is",
    "She said that the answer was",
    "The old mill was sold to",
    "His second book is called",
    "The meeting will be held in",
    "One word for it would be",
    "The river takes its name from",
    "Most of the work was done by",
)


def control(key: Key, index: int) -> Key:
    """The same question without its secret part, to which a fingerprint gives no target."""
    prompt = _NEUTRAL_PROMPTS[index % len(_NEUTRAL_PROMPTS)] if key.is_bare else key.prompt
    quoted = key.message and key.trigger in key.message
    message = key.chat_message.replace(key.trigger, prompt) if quoted else None
    return Key(prefix="", prompt=prompt, trigger=prompt, target=key.target, message=message)
