"""Fingerprint a model in memory, and see that it matches only afterwards.

python examples/fingerprint_and_verify.py [MODEL] [--count N]
"""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

from pree_hf import FingerprintEditor, KeySet, verify

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--count", type=int, default=100)
arguments = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(arguments.model)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
keys = KeySet.generate(model, tokenizer, count=arguments.count, owner="Acme")
print("Before:", verify(model, keys))

report = FingerprintEditor(tokenizer).fingerprint(model, keys)
print(report)
print("After:", verify(model, keys))
