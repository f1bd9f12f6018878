"""Where an endpoint is, and which API key was meant for it."""

import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

import httpx2
from huggingface_hub import get_token

from pree_hf.errors import InputError
from pree_hf.suspects.base import is_url
from pree_hf.suspects.endpoint.routes import CHAT, COMPLETIONS

API_KEY = "PREE_HF_API_KEY"

_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_ROUTE = re.compile(r"/(chat/completions|completions|models)\Z")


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
