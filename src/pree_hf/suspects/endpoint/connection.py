"""Where an endpoint is, which API key was meant for it, and the limits on the connection to it.

Left alone, the `openai` client sends whatever keys and headers the environment holds, follows redirects,
reads a body of any size for any length of time, and logs parts of a reply, where a server can echo a trigger.
"""

import logging
import os
import re
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx2
import openai
from huggingface_hub import get_token

from pree_hf.errors import InputError
from pree_hf.suspects.endpoint.routes import CHAT, COMPLETIONS

API_KEY = "PREE_HF_API_KEY"

_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_ROUTE = re.compile(r"/(chat/completions|completions|models)\Z")

MAX_BODY_BYTES = 4 * 2**20

_THREAD = "pree-hf endpoint"
_KEPT_HEADERS = ("retry-after", "retry-after-ms")

for _name in ("httpx2", *(f"httpcore2.{part}" for part in ("connection", "http11", "proxy", "socks"))):
    logging.getLogger(_name).addFilter(lambda _: threading.current_thread().name != _THREAD)


def is_url(suspect: Any) -> bool:
    return isinstance(suspect, str) and suspect.strip().lower().startswith(("http://", "https://"))


def without_secrets(suspect: str) -> str:
    """A suspect's name for a report. A URL that is refused for holding a password must not show it."""
    return re.sub(r"(?<=//).*@|[?#].*", "", suspect, flags=re.DOTALL) if is_url(suspect) else suspect


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    path: str
    routes: tuple[str, ...]

    @classmethod
    def parse(cls, url: str) -> "Address":
        """Takes the server, its base URL, or the URL of one route, which is then the only one asked."""
        try:
            parts = urlsplit(url.strip())
            name, port = (parts.hostname or "").rstrip("."), parts.port
            httpx2.URL(url.strip(), host=name.encode("idna").decode())
        except (ValueError, httpx2.InvalidURL):
            name = ""
        if not name or not url.strip().isprintable() or " " in url.strip():
            raise InputError("That URL is malformed. Write it as https://host/v1.")
        if "@" in parts.netloc or parts.query:
            raise InputError(f"A URL takes no password and no query. Put the server's API key in {API_KEY}.")
        if name in _HUB_HOSTS:
            raise InputError("That is a page of the Hub. Give its repo id instead, as owner/name.")
        host = f"[{name}]" if ":" in name else name
        if port not in (None, {"http": 80, "https": 443}.get(parts.scheme)):
            host += f":{port}"
        path, routes = parts.path.rstrip("/") or "/v1", (CHAT, COMPLETIONS)
        if route := _ROUTE.search(path):
            return cls(
                parts.scheme, host, path[: route.start()], (route[1],) if route[1] in routes else routes
            )
        return cls(parts.scheme, host, path, routes)

    @property
    def base_url(self) -> str:
        return f"{self.scheme}://{self.host}{self.path}"

    def api_key(self) -> str | None:
        """`OPENAI_API_KEY` belongs to one provider, and goes only where the `openai` client would send it."""
        variable = API_KEY if os.environ.get(API_KEY, "").strip() else "OPENAI_API_KEY"
        key = os.environ.get(variable, "").strip()
        if not key or (variable != API_KEY and not self._is_openai_provider()):
            return None
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{variable} holds characters that no API key has.")
        if key == get_token():
            raise InputError(
                f"{variable} holds your Hub token, which is never sent to a suspect. Use a key made for this "
                "server alone."
            )
        return key

    def _is_openai_provider(self) -> bool:
        try:
            provider = Address.parse(os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1")
        except InputError:
            return False
        return (provider.scheme, provider.host) == (self.scheme, self.host)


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
