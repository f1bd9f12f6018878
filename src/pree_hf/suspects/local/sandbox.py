"""Acting on a suspect's template, tokenizer or config where it cannot hang or exhaust this process."""

import os
import signal
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import TypeVar

import psutil

Result = TypeVar("Result")

_SPARE_MEMORY = 2 * 2**30


def run_isolated(work: Callable[[], Result], seconds: float) -> Result | None:
    """The result of `work`, or None if it failed or overran. What it raises or prints may hold a trigger."""
    if not hasattr(os, "fork"):
        with suppress(Exception):
            return work()
        return None
    receiver, sender = Pipe(duplex=False)
    with receiver:
        with sender, warnings.catch_warnings():
            # Forking beside threads is a risk for their locks. The child does no arithmetic, and is timed.
            warnings.simplefilter("ignore", DeprecationWarning)
            # Not a `multiprocessing.Process`, which a worker of a pool may not start.
            if not (child := os.fork()):
                try:
                    _run(work, sender)
                finally:
                    os._exit(0)
        try:
            return receiver.recv() if receiver.poll(seconds) else None
        except EOFError:
            return None
        finally:
            # It is gone already where the program ignores SIGCHLD.
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def confine(limit: str, spare: int) -> None:
    """Let this process take only so many more bytes by that limit, and leave no core dump with triggers."""
    if os.name != "posix":
        return
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    most = psutil.Process().memory_info().vms + spare
    # Refused where the limit is lower already, and by macOS.
    with suppress(ValueError, OSError):
        resource.setrlimit(getattr(resource, limit), (most, most))


def _run(work: Callable[[], object], sender: Connection) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    confine("RLIMIT_AS", _SPARE_MEMORY)
    sender.send(work())
