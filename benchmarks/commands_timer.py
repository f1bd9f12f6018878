"""Runs jobs, each in a fork of its own, and says what they cost. Both come as one JSON object a line.

    python benchmarks/commands_timer.py [MODULE ...]

The modules are imported first, and cost a job nothing. It is a process apart because a child's peak
memory starts at its parent's.
"""

import json
import os
import sys
import time
import traceback
from importlib import import_module
from typing import Any


def work(job: dict[str, Any]) -> int:
    """A job has the `arguments` of a command, or else Python `code`."""
    os.chdir(job["folder"])
    os.environ.update(job["environment"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), stream)
    if "arguments" in job:
        os.execv(sys.executable, [sys.executable, "-m", "pree_hf", *job["arguments"]])
    try:
        exec(job["code"], {})
    except Exception:
        traceback.print_exc()
        return 2
    return 0


def main() -> None:
    for name in sys.argv[1:]:
        import_module(name)
    print("ready", flush=True)
    for line in sys.stdin:
        started = time.perf_counter()
        if not (child := os.fork()):
            os._exit(work(json.loads(line)))
        _, status, usage = os.wait4(child, 0)
        cost = {
            "status": os.waitstatus_to_exitcode(status),
            "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2),
            "seconds": round(time.perf_counter() - started, 2),
            "peak_gb": round(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, 2),
        }
        print(json.dumps(cost), flush=True)


if __name__ == "__main__":
    main()
