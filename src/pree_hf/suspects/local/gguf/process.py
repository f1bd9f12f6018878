"""Starting the child that runs llama.cpp, and waiting a limited time for its replies."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from threading import Event, Timer
from typing import Any

from pree_hf.errors import ModelError
from pree_hf.suspects.local.gguf import child


class RefusedError(ModelError):
    """llama.cpp declined in good order, as for an architecture that is newer than it."""


class Process:
    def __init__(self) -> None:
        # A new interpreter: neither a GPU nor OpenMP's threads survive a fork.
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", child.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Its logs may quote a trigger, and so may the debugger that it would start on an abort.
            stderr=subprocess.DEVNULL,
            env=os.environ
            | {"GGML_NO_BACKTRACE": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        self._overran = Event()

    def request(self, seconds: float, name: str, *arguments: Any) -> Any:
        """What that method of `child.Session` returns."""
        requests, replies = self._child.stdin, self._child.stdout
        assert requests and replies
        timer = Timer(seconds, self._give_up)
        timer.start()
        try:
            requests.write(json.dumps([name, *arguments]).encode() + b"\n")
            requests.flush()
            reply = json.loads(replies.readline())
            data = bytearray(reply["bytes"])
            whole = replies.readinto(data) == len(data)  # type: ignore[attr-defined]
        except (OSError, ValueError):
            whole = False
        finally:
            timer.cancel()
        if not whole:
            fault = "took too long over" if self._overran.is_set() else "crashed on"
            raise ModelError(f"llama.cpp {fault} it, so it is damaged or does not fit in memory.")
        if "refusal" in reply:
            raise RefusedError(f"llama.cpp cannot run it ({reply['refusal']!r:.200}).")
        return reply.get("result", data)

    def close(self) -> None:
        self._child.kill()
        # A request that a dead child never read is still to be flushed.
        with suppress(OSError), self._child:
            pass
        self._child.wait()

    def _give_up(self) -> None:
        self._overran.set()
        self._child.kill()
