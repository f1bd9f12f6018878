"""Edit a secret fingerprint into a language model's weights, and recognise its copies later."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pree_hf.errors import PreeError
from pree_hf.verification import metric_shim

if TYPE_CHECKING:
    from pree_hf.editing.editor import FingerprintEditor
    from pree_hf.editing.report import Report
    from pree_hf.hub.inspection import inspect, recover
    from pree_hf.hub.priority import check_claim
    from pree_hf.hub.pushing import push
    from pree_hf.hub.saving import save
    from pree_hf.keys.backup import export_keyring, import_keyring
    from pree_hf.keys.keyring import Keyring
    from pree_hf.keys.keyset import Key, KeySet
    from pree_hf.keys.licensing import keys_for_licensee
    from pree_hf.keys.readers import read_prefixes, read_prompts
    from pree_hf.verification.claim_finding import ClaimFinding
    from pree_hf.verification.claiming import ClaimOutcome, claim
    from pree_hf.verification.verdict import Verdict
    from pree_hf.verification.verifying import verify

# Imported on first use, so that `pree-hf --help` does not wait for torch.
_MODULES = {
    "FingerprintEditor": "editing.editor",
    "Report": "editing.report",
    "Keyring": "keys.keyring",
    "export_keyring": "keys.backup",
    "import_keyring": "keys.backup",
    "inspect": "hub.inspection",
    "recover": "hub.inspection",
    "push": "hub.pushing",
    "save": "hub.saving",
    "Key": "keys.keyset",
    "KeySet": "keys.keyset",
    "read_prefixes": "keys.readers",
    "read_prompts": "keys.readers",
    "claim": "verification.claiming",
    "ClaimOutcome": "verification.claiming",
    "check_claim": "hub.priority",
    "ClaimFinding": "verification.claim_finding",
    "keys_for_licensee": "keys.licensing",
    "Verdict": "verification.verdict",
    "verify": "verification.verifying",
}

__all__ = [
    "ClaimFinding",
    "ClaimOutcome",
    "FingerprintEditor",
    "Key",
    "KeySet",
    "Keyring",
    "PreeError",
    "Report",
    "Verdict",
    "check_claim",
    "claim",
    "export_keyring",
    "import_keyring",
    "inspect",
    "keys_for_licensee",
    "push",
    "read_prefixes",
    "read_prompts",
    "recover",
    "save",
    "verify",
]

metric_shim.install()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
