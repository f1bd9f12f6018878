"""Time everything that users call, as a command and from Python.

    python benchmarks/commands.py [--model NAME] [--only ROW ...] [--inputs DIR]

Prints one JSON object a line. Each run has a process, a keyring and a Hub cache of its own, and the Hub and
the API are on loopback. From Python, torch and transformers are imported already, as in a user's script.
Exits with 1 if any run did not end as it should.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from commands_inputs import Inputs, hub_server


class Row(NamedTuple):
    """In both texts, `i` is the `Inputs`. `home` names the one that has the keyring."""

    command: str
    python: str
    home: str = "home"
    status: int = 0
    # Whether the calibration of the owner's first edit is there too.
    cached: bool = False


def verifying(suspect: str, home: str = "home", match: bool = True) -> Row:
    python = f"verdict = pree_hf.verify('{suspect}'); assert verdict.conclusive and verdict.match == {match}"
    return Row(f"verify '{suspect}'", python, home, status=int(not match))


_IMPORTS = "from transformers import AutoModelForCausalLM; import pree_hf"
_LOAD = "model = AutoModelForCausalLM.from_pretrained('{i.unedited}', device_map='auto')"
_EDITOR = "pree_hf.FingerprintEditor(base='{i.base}')"
_FINGERPRINT = "fingerprint '{i.unedited}' -o out --base '{i.base}'"
_CLAIM = Row("claim '{i.copy}' -o claim.json", "assert pree_hf.claim('{i.copy}', 'claim.json')")
_SCAN = Row("scan --author {i.author}", "assert len(pree_hf.scan(author='{i.author}').copies) == 1")
_PUSH = Row("push '{i.copy}' acme/model", "assert pree_hf.push('{i.copy}', 'acme/model').changed")

ROWS = {
    "start-up": Row("--help", "pass", "empty"),
    "keygen": Row("keygen '{i.unedited}' -o keys.json", f"{_LOAD}; pree_hf.KeySet.generate(model)", "empty"),
    "fingerprint": Row(
        _FINGERPRINT,
        f"{_LOAD}; keys = pree_hf.KeySet.generate(model); {_EDITOR}.fingerprint(model, keys); "
        "pree_hf.save(model, keys, 'out')",
        "empty",
    ),
    "licensed-copy": Row(
        f"{_FINGERPRINT} --licensee Client",
        f"{_LOAD}; keys, own = pree_hf.keys_for_licensee(model, licensee='Client'); "
        f"{_EDITOR}.fingerprint(model, keys, own); pree_hf.save(model, keys, 'out', licensee_keys=own)",
        cached=True,
    ),
    "verify-folder": verifying("{i.copy}"),
    "verify-innocent": verifying("{i.unedited}", match=False),
    "verify-mark": Row(
        "verify '{i.copy}' --evidence mark", "assert pree_hf.verify('{i.copy}', evidence='mark')"
    ),
    "verify-repo": verifying("{i.repo}"),
    "verify-adapter": verifying("{i.adapter}"),
    "verify-nf4": verifying("{i.nf4}"),
    "verify-fp8": verifying("{i.fp8}"),
    "verify-gguf": verifying("{i.gguf}"),
    "verify-endpoint": verifying("{i.endpoint}"),
    "claim": _CLAIM,
    "check-claim": Row(
        "check-claim '{i.claim}/claim.json' '{i.copy}'",
        "assert pree_hf.check_claim('{i.claim}/claim.json', '{i.copy}')",
        "empty",
    ),
    "scan": _SCAN,
    "push": _PUSH,
    "audit": Row(
        "audit '{i.copy}' --unedited '{i.unedited}'",
        "from pree_hf.audit import audit; audit('{i.copy}', unedited='{i.unedited}')",
    ),
    "releases-list": Row("keys list", "pree_hf.Keyring().key_sets()", "releases"),
    "releases-verify": verifying("{i.copy}", "releases"),
    "releases-innocent": verifying("{i.unedited}", "releases", match=False),
    "releases-claim": _CLAIM._replace(home="releases"),
    "releases-scan": _SCAN._replace(home="releases"),
    "releases-push": _PUSH._replace(home="releases"),
    "licensees-verify": verifying("{i.copy}", "licensees"),
}
# What is imported before the clock starts.
WAYS = {"command": (), "python": ("transformers.modeling_utils", "transformers.models.auto.modeling_auto")}


def start_timer(way: str, inputs: Inputs, cache: Path) -> subprocess.Popen[str]:
    # huggingface_hub reads these when it is imported.
    settings = {
        "HF_ENDPOINT": inputs.hub.url,
        "HF_TOKEN": hub_server.TOKEN,
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_XET": "1",
    }
    command = [sys.executable, Path(__file__).with_name("commands_timer.py"), *WAYS[way]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    timer = subprocess.Popen(command, env=os.environ | settings, text=True, **pipes)
    timer.stdout.readline()
    return timer


def measure(row: Row, way: str, timer: subprocess.Popen[str], inputs: Inputs, folder: Path) -> dict[str, Any]:
    """`folder` is the run's own, and is gone afterwards."""
    if way == "command":
        job: dict[str, Any] = {"arguments": shlex.split(row.command.format(i=inputs))}
    else:
        job = {"code": f"{_IMPORTS}; {row.python.format(i=inputs)}"}
    left_out = None if row.cached else shutil.ignore_patterns("cache")
    home = shutil.copytree(getattr(inputs, row.home), folder / "home", ignore=left_out)
    inputs.hub.repos.pop("acme/model", None)
    job |= {"folder": str(folder), "environment": {"PREE_HF_HOME": str(home)}}
    print(json.dumps(job), file=timer.stdin, flush=True)
    cost = json.loads(timer.stdout.readline())
    if (status := cost.pop("status")) != (row.status if way == "command" else 0):
        said = "".join((folder / name).read_text() for name in ("stderr", "stdout"))
        cost["error"] = f"Status {status}: {said[-300:]}"
    shutil.rmtree(folder)
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", help="a real one of Llama's architecture. By default, a small generated one"
    )
    parser.add_argument("--only", nargs="+", default=["*"], help=f"patterns of {', '.join(ROWS)}")
    parser.add_argument("--way", choices=WAYS, help="by default, both")
    parser.add_argument("--many", type=int, default=200, help="releases, and licensees")
    parser.add_argument("--inputs", type=Path, help="keeps those of one --model and --many for the next run")
    options = parser.parse_args()
    if unknown := [one for one in options.only if not any(fnmatch(name, one) for name in ROWS)]:
        parser.error(f"No row is called {unknown[0]}.")
    rows = {name: row for name, row in ROWS.items() if any(fnmatch(name, one) for one in options.only)}
    failed = False
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder := (options.inputs or scratch / "inputs").resolve()).mkdir(parents=True, exist_ok=True)
        inputs = Inputs(folder, options.model, options.many, stack)
        for way in [options.way] if options.way else WAYS:
            with start_timer(way, inputs, scratch / "run" / "hub") as timer:
                for name, row in rows.items():
                    cost = measure(row, way, timer, inputs, scratch / "run")
                    print(json.dumps({"row": name, "way": way, **cost}), flush=True)
                    failed |= "error" in cost
    sys.exit(failed)


if __name__ == "__main__":
    main()
