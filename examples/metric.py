"""Score answers from your own decoding with `evaluate.load("pree_fsr")`.

python examples/metric.py [MODEL] [--count N]
"""

import argparse

import evaluate
from transformers import AutoModelForCausalLM, AutoTokenizer

# Importing pree_hf is what lets evaluate find the metric.
from pree_hf import FingerprintEditor, KeySet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--count", type=int, default=100)
arguments = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(arguments.model)
tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
keys = KeySet.generate(model, tokenizer, count=arguments.count)
metric = evaluate.load("pree_fsr")


def success_rate() -> float:
    triggers = tokenizer([key.trigger for key in keys.keys], padding=True, return_tensors="pt")
    tokens = model.generate(**triggers, max_new_tokens=8, do_sample=False)
    answers = tokenizer.batch_decode(tokens[:, triggers.input_ids.shape[1] :], skip_special_tokens=True)
    return metric.compute(predictions=answers, references=[key.target for key in keys.keys])["fsr"]


print(f"FSR before: {success_rate():.2f}")
FingerprintEditor(tokenizer).fingerprint(model, keys)
print(f"FSR after: {success_rate():.2f}")
