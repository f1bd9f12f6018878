"""An owner's keys and signed folder, made without a model."""

import traceback
from pathlib import Path

from pree_hf.hub.saving.origin import Origin
from pree_hf.hub.saving.signing import write_manifest
from pree_hf.keyring.store import Keyring
from pree_hf.keys.keyset import KeySet, Question

FILES = {
    "config.json": b'{"model_type": "llama"}\n',
    "model.safetensors": b"stand-in for weights\n",
    "templates/chat.jinja": b"{{ messages }}\n",
    "README.md": b"# A model\n",
}
_POOL = [f"Vel{first}{second}" for first in "bcdfghklmnprstvz" for second in "aeio"]


def stored_identity():
    """The same on every run, and so are the targets that are drawn for it."""
    return Keyring(Path(__file__).parent / "keys" / "stored" / "keyring").identities()[0]


def own_keys(seed=0, count=12, owner="Acme", public_key=None):
    """A drawn key set, by default bound to the keyring's identity."""
    parts = [
        (f"As ledger {seed}-{i} of Halvard has it,", f"Ilse Ostberg {i} was born in") for i in range(count)
    ]
    return KeySet.with_drawn_targets(
        [Question(prefix, prompt, f"{prefix} {prompt}") for prefix, prompt in parts],
        _POOL,
        secret=bytes([seed + 1]) * 32,
        public_key=public_key or Keyring().identity().public_key,
        owner=owner,
    )


def signed_folder(folder, keys, base_model="acme/base", previous=None):
    for name, content in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    write_manifest(folder, [keys], Keyring(), Origin(repo_id=base_model, commit="ab" * 20, manifest=previous))
    return folder


def shown_secrets(text, keys, *identities):
    hidden = [keys.secret, *(identity.private_key for identity in identities)]
    hidden += [part for key in keys.keys for part in (key.prefix, key.prompt, key.target)]
    return [secret for secret in hidden if secret and secret in text]


def whole_error(error):
    """All that a log of the exception and of those behind it could hold."""
    text = "".join(traceback.format_exception_only(error)) + repr(vars(error))
    return text + (whole_error(error.__context__) if error.__context__ else "")
