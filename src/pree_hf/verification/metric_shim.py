"""Makes the literal `evaluate.load("pree_fsr")` work from any folder, without importing evaluate.

evaluate has no plug-ins. When the Hub has no metric of a name, it looks in its own module cache.
"""

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

_SCRIPT = "from pree_hf.verification.metric import PreeFsr\n"


def install() -> None:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.path.expanduser(os.environ.get("HF_HOME", f"{cache}/huggingface"))  # noqa: PTH111 (never raises)
    modules = Path(os.environ.get("HF_MODULES_CACHE", f"{home}/modules"))
    slot = modules / "evaluate_modules" / "metrics" / "evaluate-metric--pree_fsr"
    script = slot / hashlib.sha256(_SCRIPT.encode()).hexdigest() / "pree_fsr.py"
    # A cache that cannot be written must not break the import.
    with suppress(OSError):
        if not script.is_file():
            script.parent.mkdir(parents=True, exist_ok=True)
            partial = script.with_name(uuid.uuid4().hex)
            partial.write_text(_SCRIPT)
            partial.replace(script)
