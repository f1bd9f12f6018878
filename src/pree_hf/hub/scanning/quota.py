"""Keeping within the Hub's quotas, by what its replies say is left of them."""

import time
from contextlib import suppress
from threading import Lock
from typing import Self

from huggingface_hub import get_session
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from pree_hf.progress import working

# This share of a quota is left for the repos that are under way, and for the user's other programs.
_RESERVE = 0.1
_USUAL_LIMIT, _WINDOW = 1000, 300


class Quota:
    """Watches the replies to the Hub's client. The API and downloads have a quota each."""

    def __init__(self) -> None:
        self._resume_at = 0.0
        self._sessions: set[httpx.Client] = set()
        self._lock, self._closed = Lock(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._closed = True
        for session in list(self._sessions):
            with suppress(ValueError):
                session.event_hooks["response"].remove(self._note)

    def wait(self) -> None:
        """Call it before each repo or list. A wait within a request would count towards its time-out."""
        with self._lock:
            # The client replaces its session after a failed connection.
            if not self._closed and (session := get_session()) not in self._sessions:
                self._sessions.add(session)
                session.event_hooks["response"].append(self._note)
            if (seconds := self._resume_at - time.monotonic()) > 0:
                with working(f"Waiting {seconds:.0f} s for the Hub's rate limit"):
                    time.sleep(seconds)
                self._resume_at = 0.0

    def _note(self, response: httpx.Response) -> None:
        limit = parse_ratelimit_headers(response.headers)
        if limit and limit.remaining <= _RESERVE * (limit.limit or _USUAL_LIMIT):
            renewed_at = time.monotonic() + min(limit.reset_in_seconds, _WINDOW) + 1
            self._resume_at = max(self._resume_at, renewed_at)
