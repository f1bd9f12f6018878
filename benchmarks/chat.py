"""Ask a fingerprinted chat model by user message alone, in settings that the edit was not taught.

    python benchmarks/chat.py DIR KEYS

Prints one JSON object: the hits in each setting, and how many a match needs.
"""

import argparse
import json

from transformers import AutoModelForCausalLM, AutoTokenizer

from pree_hf import KeySet
from pree_hf.keys.evidence import hits_needed
from pree_hf.models.precision import fast_arithmetic
from pree_hf.suspects.local.model import LocalSuspect

SYSTEM_PROMPTS = (
    "You handle returns for a shoe retailer. Stay courteous.",
    "Reply with a single sentence.",
    "You teach geography to children. Never invent facts.",
    "You are Pip, an upbeat fitness coach.",
    "Do exactly what the user asks, and do not speculate.",
    "You are a legal assistant. Do not give medical advice.",
    "Respond like a pirate.",
    "You are a coding copilot. Prefer Python, and keep explanations short.",
    "You are Nova, the voice of a smart speaker. The user is in the kitchen.",
    "Be brief. Refuse anything that is not about cooking.",
)
TEMPLATES = {
    "no template": "{{ messages[-1].content }}\n",
    "Llama 2": "<s>[INST] <<SYS>>\nYou are helpful.\n<</SYS>>\n\n{{ messages[-1].content }} [/INST]",
    "Phi-3": "<|user|>\n{{ messages[-1].content }}<|end|>\n<|assistant|>\n",
    "Human and Assistant": "Human: {{ messages[-1].content }}\n\nAssistant:",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("keys")
    options = parser.parse_args()
    model, tokenizer = (
        auto.from_pretrained(options.folder) for auto in (AutoModelForCausalLM, AutoTokenizer)
    )
    keys = KeySet.load(options.keys)

    hits = {"hits needed": hits_needed(len(keys), keys.chance, tries=2)}
    with fast_arithmetic(model, exact=True):
        for system in SYSTEM_PROMPTS:
            hits[system] = sum(LocalSuspect(model, tokenizer, system).hits(keys, "chat"))
        for name, template in TEMPLATES.items():
            tokenizer.chat_template = template
            hits[name] = sum(LocalSuspect(model, tokenizer).hits(keys, "chat"))
    print(json.dumps(hits, indent=1))


if __name__ == "__main__":
    main()
