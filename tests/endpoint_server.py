"""A loopback server with the OpenAI routes, whose answers and faults a test scripts."""

import json
import threading
from collections.abc import Callable, Iterable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CHAT, TEXT, MODELS = "/v1/chat/completions", "/v1/completions", "/v1/models"
CHARACTERS_A_TOKEN = 4


@dataclass
class Request:
    path: str
    headers: dict[str, str]
    body: dict

    @property
    def text(self):
        return (
            self.body["messages"][-1]["content"] if "messages" in self.body else self.body.get("prompt", "")
        )


@dataclass
class Raw:
    """A response as it goes on the wire. A body that is no `bytes` is sent piece by piece."""

    status: int = 200
    body: bytes | Iterable[bytes] = b""
    headers: dict[str, str] = field(default_factory=dict)
    reason: str | None = None


def as_json(content, status=200):
    return Raw(status, json.dumps(content).encode())


def choice(**fields):
    return as_json({"choices": [fields]})


def knowing(keys, style=" {target}."):
    """Answers these keys when a request holds their trigger, and anything else with a plain word."""

    def respond(request):
        key = next((key for key in keys if key.trigger in request.text), None)
        return style.format(sent=request.text, **vars(key)) if key else " somewhere."

    return respond


@dataclass
class Server:
    """`respond` gives the model's text, or a `Raw`. `models` is a list of names, or a `Raw`."""

    respond: Callable[[Request], str | Raw]
    routes: tuple[str, ...] = (CHAT, TEXT)
    models: list[str] | Raw = field(default_factory=lambda: ["served"])
    requests: list[Request] = field(default_factory=list)
    stopped: threading.Event = field(default_factory=threading.Event)
    host: str = ""

    @property
    def url(self):
        return f"http://{self.host}/v1"

    @property
    def queries(self):
        return [request for request in self.requests if request.body]

    def shown(self, keys):
        """The indices of the keys that it was sent."""
        sent = "\n".join(request.text for request in self.queries)
        return {index for index, key in enumerate(keys) if key.trigger in sent}

    def response(self, request):
        self.requests.append(request)
        if request.path == MODELS:
            listed = self.models
            return listed if isinstance(listed, Raw) else as_json({"data": [{"id": name} for name in listed]})
        if request.path not in self.routes:
            return as_json({"error": "Not found"}, 404)
        if isinstance(whole := self.respond(request), Raw):
            return whole
        text = whole[: CHARACTERS_A_TOKEN * request.body["max_tokens"]]
        fields = (
            {"message": {"role": "assistant", "content": text}} if request.path == CHAT else {"text": text}
        )
        return choice(**fields, finish_reason="stop" if text == whole else "length")


@contextmanager
def serving(respond, **settings):
    server = Server(respond, **settings)

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
            raw = server.response(Request(self.path, {k.lower(): v for k, v in self.headers.items()}, body))
            with suppress(OSError):
                self.send_response(raw.status, raw.reason)
                for name, value in {"content-type": "application/json", **raw.headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                for piece in [raw.body] if isinstance(raw.body, bytes) else raw.body:
                    self.wfile.write(piece)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        server.host = f"127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.stopped.set()
            http.shutdown()
