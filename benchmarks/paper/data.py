"""The records that the experiments are made from."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pree_hf.errors import InputError
from pree_hf.keygen.config import Prompt

# Wikidata's relations. None in CounterFact is answered by a person, so a name is a maker's or an owner's.
RELATIONS = {
    "place": {f"P{number}" for number in (17, 19, 20, 27, 30, 36, 131, 159, 190, 276, 495, 740, 937)},
    "name": {f"P{number}" for number in (108, 127, 138, 176, 178)},
}
_HELD_OUT = 12
_HELD_OUT_WORDS = 64


@dataclass(frozen=True)
class Prose:
    """Paragraphs that the paper's method preserves, and others on which harm is measured."""

    preserved: list[str]
    held_out: list[str]


def read_counterfact(path: Path, kind: str, seed: int) -> list[Prompt]:
    """Prompts about distinct subjects that ask for a place or a name, in random order."""
    prompts = {}
    for number, record in enumerate(_records(path), 1):
        try:
            fact = record["requested_rewrite"]
            if fact["relation_id"] in RELATIONS[kind]:
                subject = fact["subject"].strip()
                prompts[subject] = Prompt(fact["prompt"].replace("{}", subject).strip(), subject)
        except (KeyError, TypeError, AttributeError):
            raise InputError(
                f"Record {number} of {path} has no requested_rewrite with a prompt, subject and relation_id."
            ) from None
    return random.Random(seed).sample(list(prompts.values()), len(prompts))


def read_prose(path: Path, paragraphs: int) -> Prose:
    texts = [record.get("text") if isinstance(record, dict) else None for record in _records(path)]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"Every record of {path} must be an object with a field called 'text'.")
    usable = [text for text in texts if text and len(text.split()) > 1]
    if len(usable) <= _HELD_OUT:
        raise InputError(f"{path} has {len(usable)} paragraphs, and more than {_HELD_OUT} are needed.")
    held_out = [" ".join(text.split()[:_HELD_OUT_WORDS]) for text in usable[-_HELD_OUT:]]
    return Prose(usable[:-_HELD_OUT][:paragraphs], held_out)


def _records(path: Path) -> list[Any]:
    try:
        content = path.read_text(encoding="utf-8-sig")
        if content.lstrip().startswith("["):
            return json.loads(content)
        return [json.loads(line) for line in content.split("\n") if line.strip()]
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError:
        raise InputError(f"{path} is neither a JSON array nor JSON Lines in UTF-8.") from None
