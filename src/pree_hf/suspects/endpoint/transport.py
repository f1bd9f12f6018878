"""Requests to a server that may be hostile: bounded in number, size and time, and retried when they fail.

Left alone, an HTTP client reads a body of any size for any length of time, and puts parts of a reply into
logs and errors, where a server can echo a trigger.
"""

import logging
import threading
import time
from concurrent.futures import Future
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import httpx2

from pree_hf.errors import ModelError
from pree_hf.suspects.endpoint.connection import API_KEY, Address
from pree_hf.suspects.endpoint.routes import Failure

_MAX_BODY_BYTES = 4 * 2**20
# Seconds before each retry, unless the server names a time.
_WAITS = (0.5, 1.0, 2.0)
_LONGEST_WAIT = 120

_THREAD = "pree-hf endpoint"
for _name in ("httpx2", *(f"httpcore2.{part}" for part in ("connection", "http11", "proxy", "socks"))):
    logging.getLogger(_name).addFilter(lambda _: threading.current_thread().name != _THREAD)


class ClosedError(ModelError):
    """No further query can be sent."""


class _Attempt(NamedTuple):
    outcome: bytes | Failure
    retry_after: float | None = None


_TIMED_OUT = _Attempt(Failure("timed out", "timeout"))


class Transport:
    """`queries` counts every request that carried a text, retries included, and never exceeds `budget`."""

    def __init__(self, address: Address, budget: int) -> None:
        self.queries, self._budget, self._address = 0, budget, address
        api_key = address.api_key()
        self._client = httpx2.Client()
        self._headers = {
            "accept": "application/json",
            # Nothing is unpacked, so a small body cannot grow into a huge one.
            "accept-encoding": "identity",
            # The library's own, which does not tell the server what this is.
            "user-agent": self._client.headers["user-agent"],
        } | ({"authorization": f"Bearer {api_key}"} if api_key else {})

    def close(self) -> None:
        self._client.close()

    def check_budget(self) -> None:
        if self.queries >= self._budget:
            raise ClosedError(f"The budget of {self._budget:,} queries ran out. Raise it with --budget.")

    def send(
        self, path: str, timeout: float, body: dict[str, Any] | None = None, *, retry: bool = True
    ) -> bytes | Failure:
        """Post `body`, or without one get the path."""
        # Not built by the client, which would add the cookies that the server set.
        request = httpx2.Request(
            "POST" if body else "GET",
            f"{self._address.base_url}/{path}",
            json=body,
            headers=self._headers,
            extensions={"timeout": httpx2.Timeout(timeout).as_dict()},
        )
        waits = list(_WAITS if retry else ())
        while True:
            if body:
                self.check_budget()
                self.queries += 1
            outcome, retry_after = self._attempt(request, timeout)
            if isinstance(outcome, bytes):
                return outcome
            self._refuse_if_final(outcome.status, retry_after)
            if outcome.kind not in ("outage", "timeout") or not waits or (retry_after or 0) > _LONGEST_WAIT:
                return outcome
            usual = waits.pop(0)
            time.sleep(retry_after or usual)

    def _refuse_if_final(self, status: int | None, retry_after: float | None) -> None:
        if status in (401, 402):
            fault = f"wants a valid API key (HTTP {status}). Put one for that server in {API_KEY}."
        elif status in range(300, 400):
            fault = f"redirects (HTTP {status}), and keys follow no redirect. Give the final URL."
        elif status == 429 and (retry_after or 0) > _LONGEST_WAIT:
            fault = "limits the rate of queries (HTTP 429), and asks for a long wait. Try later."
        else:
            return
        raise ClosedError(f"{self._address.host} {fault}")

    def _attempt(self, request: httpx2.Request, timeout: float) -> _Attempt:
        """The library's time-outs start anew with each byte, so only a thread can bound the exchange."""
        attempt: Future[_Attempt] = Future()

        def exchange() -> None:
            try:
                attempt.set_result(self._exchange(request, time.monotonic() + timeout))
            except httpx2.TimeoutException:
                attempt.set_result(_TIMED_OUT)
            except Exception:  # of any kind, since it may quote the server
                attempt.set_result(_Attempt(Failure("the connection failed", "outage")))

        threading.Thread(target=exchange, name=_THREAD, daemon=True).start()
        try:
            return attempt.result(timeout)
        except TimeoutError:
            return _TIMED_OUT

    def _exchange(self, request: httpx2.Request, deadline: float) -> _Attempt:
        with closing(self._client.send(request, stream=True, follow_redirects=False)) as response:
            if not response.is_success:
                # Its body is left unread: the status is all that is reported.
                status = response.status_code
                passing = status in (408, 409, 429) or (status >= 500 and status != 501)
                failure = Failure(f"HTTP {status}", "outage" if passing else "refusal", status)
                return _Attempt(failure, _retry_after(response.headers))
            body = bytearray()
            for chunk in response.iter_raw():
                body += chunk
                if len(body) > _MAX_BODY_BYTES:
                    return _Attempt(Failure(f"larger than {_MAX_BODY_BYTES // 2**20} MiB"))
                if time.monotonic() > deadline:
                    return _TIMED_OUT
            return _Attempt(bytes(body))


def _retry_after(headers: httpx2.Headers) -> float | None:
    """In seconds. A server may give milliseconds, seconds or a date."""
    for read in (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    ):
        with suppress(KeyError, ValueError, OverflowError):
            if (seconds := read()) > 0:
                return seconds
    return None
