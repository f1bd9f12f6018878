"""Acting on a suspect's template, tokenizer or config where it cannot hang or exhaust this process."""

import multiprocessing
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeVar

import psutil

Result = TypeVar("Result")

_SPARE_MEMORY = 2 * 2**30


def run_isolated(work: Callable[[], Result], seconds: float) -> Result | None:
    """The result of `work`, or None if it failed or overran. What it raises or prints may hold a trigger."""
    if "fork" not in multiprocessing.get_all_start_methods():
        with suppress(Exception):
            return work()
        return None
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_run, args=(work, sender), daemon=True)
    with receiver:
        with sender, warnings.catch_warnings():
            # Forking beside threads is a risk for their locks. The child does no arithmetic, and is timed.
            warnings.simplefilter("ignore", DeprecationWarning)
            child.start()
        try:
            return receiver.recv() if receiver.poll(seconds) else None
        except EOFError:
            return None
        finally:
            child.kill()
            child.join()


def _run(work: Callable[[], object], sender: Connection) -> None:
    import resource

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    limit = psutil.Process().memory_info().vms + _SPARE_MEMORY
    # Refused where the limit is lower already, and by macOS.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    with suppress(BaseException):
        sender.send(work())
