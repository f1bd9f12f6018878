"""Fingerprint a model, save it, publish it and check what was published.

python examples/publish.py [MODEL] [--count N] [--output DIR] [--repo OWNER/NAME]

Without --repo, the push is a dry run. With it, the repo is private, and you first need `hf auth login` and
`pree-hf keys export FILE`.
"""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

import pree_hf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--count", type=int, default=100)
parser.add_argument("--output", default="fingerprinted")
parser.add_argument("--repo")
arguments = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(arguments.model)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
keys = pree_hf.KeySet.generate(model, tokenizer, count=arguments.count, owner="Acme")
pree_hf.FingerprintEditor(tokenizer).fingerprint(model, keys)

# The keys go into the keyring, so nothing below needs to be given them.
folder = pree_hf.save(model, keys, arguments.output, tokenizer)
publication = pree_hf.push(folder, arguments.repo or "acme/model", private=True, dry_run=not arguments.repo)
print("Would publish at" if publication.dry_run else "Published at", publication.url)

published = arguments.repo or folder
print("Files are as signed:", pree_hf.inspect(published).intact)
print(pree_hf.verify(published))
