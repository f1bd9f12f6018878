"""The wire under the `openai` client, for a server that is not trusted.

Left alone, the client sends whatever keys and headers the environment holds, follows redirects, reads a body
of any size for any length of time, and logs parts of the reply, in which a server can echo a trigger.
"""

import logging
import threading
import time
from concurrent.futures import Future
from typing import Any

import httpx2
import openai

MAX_BODY_BYTES = 4 * 2**20

_THREAD = "pree-hf endpoint"
_KEPT_HEADERS = ("retry-after", "retry-after-ms")

for _name in ("httpx2", *(f"httpcore2.{part}" for part in ("connection", "http11", "proxy", "socks"))):
    logging.getLogger(_name).addFilter(lambda _: threading.current_thread().name != _THREAD)


class OversizedBodyError(openai.OpenAIError):
    """The client passes errors of its own family on, and does not retry them."""


class OutOfBudgetError(openai.OpenAIError):
    pass


class GuardedHttp(httpx2.Client):
    """`queries` counts every request that carried a text, retries included, and never exceeds `budget`."""

    def __init__(self, api_key: str | None, budget: int) -> None:
        super().__init__()
        self.queries, self.budget = 0, budget
        self._sent_headers = {
            "accept": "application/json",
            # Nothing is unpacked, so a small body cannot grow into a huge one.
            "accept-encoding": "identity",
            "content-type": "application/json",
            "user-agent": f"OpenAI/Python {openai.__version__}",
        } | ({"authorization": f"Bearer {api_key}"} if api_key else {})

    def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        if request.method == "POST":
            if self.queries >= self.budget:
                raise OutOfBudgetError
            self.queries += 1
        timeouts = request.extensions["timeout"]
        bare = httpx2.Request(
            request.method,
            request.url,
            content=request.content,
            headers=self._sent_headers,
            extensions={"timeout": timeouts},
        )
        outcome: Future[httpx2.Response] = Future()

        def exchange() -> None:
            try:
                outcome.set_result(self._exchange(bare, time.monotonic() + timeouts["read"]))
            except Exception as error:
                outcome.set_exception(error)

        # The library's time-outs start anew with each byte, so only a thread can bound the whole exchange.
        threading.Thread(target=exchange, name=_THREAD, daemon=True).start()
        try:
            return outcome.result(timeouts["read"])
        except TimeoutError:
            raise httpx2.ReadTimeout("", request=bare) from None

    def _exchange(self, request: httpx2.Request, deadline: float) -> httpx2.Response:
        body = bytearray()
        response = super().send(request, stream=True, follow_redirects=False)
        try:
            # An error's body is left unread: its status is all that is reported.
            for chunk in response.iter_raw() if response.is_success else ():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise OversizedBodyError
                if time.monotonic() > deadline:
                    raise TimeoutError
        finally:
            response.close()
        headers = [
            (name, value) for name, value in response.headers.raw if name.lower().decode() in _KEPT_HEADERS
        ]
        return httpx2.Response(response.status_code, headers=headers, content=bytes(body), request=request)
