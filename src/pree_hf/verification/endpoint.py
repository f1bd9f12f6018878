"""A model behind an OpenAI-compatible API: one key in, one answer or one failure out.

Nothing that the server wrote reaches a message, since servers echo requests.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

import httpx2
import openai
from pydantic import BaseModel, ValidationError

from pree_hf.errors import InputError, ModelError, listing
from pree_hf.keys import matching
from pree_hf.keys.keyset import Key
from pree_hf.verification.address import API_KEY, Address
from pree_hf.verification.replies import Models, Reply
from pree_hf.verification.suspect import Rendering
from pree_hf.verification.transport import MAX_BODY_BYTES, GuardedHttp, OutOfBudgetError, OversizedBodyError

Body = TypeVar("Body", bound=BaseModel)

DEFAULT_TIMEOUT = 30.0
RETRIES = 3

_BEFORE_PREFILL = {"role": "user", "content": "Go on."}
# Some servers continue a reply only when told so, and others refuse any field that they do not know.
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
_HARMLESS = "The first month of the year is"
_LONG_TRIES = 3
_THINKING_TOKENS = 1024
# A route is given up after this many failures in a row. One that was retried in vain counts as three.
_STRIKES = 8


@dataclass(frozen=True)
class Failure:
    """A query that gave no evidence either way. A `refusal` may mean that the route does not exist."""

    cause: str
    kind: Literal["unreadable", "refusal", "outage", "timeout"] = "unreadable"


@dataclass
class _Route:
    path: str
    # What its replies need room for. It grows when one is cut off.
    room: Literal["word", "restatement", "thinking"]
    # A template may open the thinking itself. So many long replies are tried, to see if there is any.
    long_tries: int
    works: bool = False
    absent: Failure | None = None
    strikes: int = 0

    @property
    def usable(self) -> bool:
        return not self.absent and self.strikes < _STRIKES


class ClosedError(ModelError):
    """No further query can be sent."""


class Endpoint:
    def __init__(self, address: Address, http: GuardedHttp, client: openai.OpenAI, timeout: float) -> None:
        self.address, self.model = address, ""
        self.failures: Counter[str] = Counter()
        self._http, self._client, self._timeout = http, client, timeout
        self._chat = _Route("chat/completions", "restatement", long_tries=_LONG_TRIES)
        self._text = _Route("completions", "word", long_tries=0)
        self._listed: list[str] = []
        self._continue = _CONTINUE
        for route in (self._chat, self._text):
            route.absent = None if route.path in address.routes else Failure("not asked")

    @property
    def queries(self) -> int:
        return self._http.queries

    def ways(self, taught_to_restate: bool) -> tuple[Rendering, ...]:
        """The renderings worth asking, the likeliest first: two at most, on the routes that it may have."""
        if self._chat.absent:
            return ("text",)
        if taught_to_restate:
            return ("chat",) if self._text.absent else ("chat", "text")
        return ("chat", "prefill") if self._text.absent else ("text", "chat")

    def find_model(self, name: str | None) -> None:
        """Settle which model is asked, and see that this is an API, before any trigger is sent."""
        get = partial(self._client.get, "/models", options={"max_retries": RETRIES if name is None else 0})
        try:
            models = self._call(get, Models)
        except ClosedError:
            if name is None:
                raise
            # A key may be good for queries and not for the list.
            models = Failure("refused", "refusal")
        if isinstance(models, Models):
            self._listed = list(dict.fromkeys(model.id for model in models.data))
        elif name is None and models.kind in ("outage", "timeout"):
            raise ModelError(f"{self.address.base_url} could not be asked for its models: {models.cause}.")
        if name is None and len(self._listed) > 1:
            raise InputError(f"{self.address.host} serves several models. {self._choices()}")
        # A server with one model and no list takes any name.
        self.model = name or next(iter(self._listed), "default")
        if self.model not in self._listed:
            for route in (self._chat, self._text):
                if not route.absent and (failure := self._probe(route)) and not route.absent:
                    self._strike(route, failure)
            if not (self._chat.works or self._text.works):
                raise ModelError(self.explain_failures())

    def answer(self, key: Key, words: Collection[str], rendering: Rendering) -> str | Failure:
        """The text that `matching.opens_with` is to read. `words` are all that a target may be."""
        route = self._route(rendering)
        if not route.usable:
            return route.absent or Failure("given up")
        outcome = self._ask(key, words, rendering)
        if isinstance(outcome, Failure) and outcome.kind == "unreadable":
            outcome = self._ask(key, words, rendering)
        if not isinstance(outcome, Failure):
            route.strikes = 0
            return outcome
        if outcome.kind == "refusal" and not route.works:
            self._probe(route)
        if not route.absent:
            self._strike(route, outcome)
        return outcome

    def check_usable(self, renderings: Collection[Rendering]) -> None:
        if self.queries >= self._http.budget:
            raise ClosedError(self._out_of_budget())
        if not any(self._route(rendering).usable for rendering in renderings):
            raise ClosedError(self.explain_failures())

    def explain_failures(self) -> str:
        routes = [route for route in (self._chat, self._text) if route.path in self.address.routes]
        causes = [f"/{route.path}: {route.absent.cause}" for route in routes if route.absent]
        stated = f"{self.address.base_url} gives no usable reply ({'; '.join([*causes, *self.failures])})."
        if "timed out" in stated:
            return f"{stated} Allow it more time with --timeout."
        if len(causes) < len(routes):
            return stated
        if self._listed and self.model not in self._listed:
            return f"{stated} It lists no model of that name. {self._choices()}"
        return f"{stated} Check the URL, the name given with --model, and the API key in {API_KEY}."

    def _route(self, rendering: Rendering) -> _Route:
        return self._text if rendering in ("text", "plain") else self._chat

    def _ask(self, key: Key, words: Collection[str], rendering: Rendering) -> str | Failure:
        """Asks again only if a reply gave none of the words, so the server never gets a second guess."""
        route, text = self._route(rendering), key.chat_message if rendering == "chat" else key.trigger
        word = 8 + max(len(one.encode()) for one in words)
        restatement = word + 2 * len(text.encode()) // 3
        rooms = {"word": word, "restatement": restatement, "thinking": restatement + _THINKING_TOKENS}
        while True:
            trying = route.room == "thinking" and route.long_tries > 0
            reply = self._send(route, text, rooms[route.room], prefill=rendering == "prefill")
            if trying:
                route.room = "restatement"
            if isinstance(reply, Failure):
                # A passing fault shows nothing. A refusal may mean that the server has no such room.
                route.long_tries -= trying and reply.kind == "refusal"
                return reply
            route.works = True
            answer = matching.served_answer(reply.text, key.prompt, words)
            if trying and (reply.thinks or answer):
                route.room, route.long_tries = "thinking", 0
            elif trying:
                route.long_tries = route.long_tries - 1 if reply.cut else 0
            if reply.filtered:
                return Failure("filtered")
            if answer:
                return answer
            if reply.cut and not trying and route.room != "thinking" and (reply.thinks or route.long_tries):
                route.room, route.long_tries = "thinking", 0 if reply.thinks else route.long_tries
            elif reply.cut and route.room == "word" and reply.ends_within(text):
                route.room = "restatement"
            elif matching.past_thinking(reply.text).strip():
                return ""
            else:
                return Failure("cut off while thinking" if reply.thinks else "empty")

    def _probe(self, route: _Route) -> Failure | None:
        """A route that refuses even this does not exist. One that takes it was refusing the trigger."""
        reply = self._send(route, _HARMLESS, 4)
        if not isinstance(reply, Failure):
            route.works = True
            return None
        if reply.kind == "refusal":
            route.absent = reply
        return reply

    def _send(self, route: _Route, text: str, tokens: int, prefill: bool = False) -> Reply | Failure:
        patience = self._timeout * (4 if tokens > _THINKING_TOKENS else 1)
        body: dict[str, object] = {"model": self.model, "max_tokens": tokens, "temperature": 0}
        if prefill:
            body |= {"messages": [_BEFORE_PREFILL, {"role": "assistant", "content": text}], **self._continue}
        elif route is self._chat:
            body["messages"] = [{"role": "user", "content": text}]
        else:
            body["prompt"] = text
        # Not the client's typed methods, since that of the completions route is deprecated.
        post = partial(self._client.post, f"/{route.path}", body=body, options={"timeout": patience})
        reply = self._call(post, Reply)
        if prefill and self._continue and isinstance(reply, Failure) and reply.kind == "refusal":
            self._continue = {}
            return self._send(route, text, tokens, prefill)
        return reply

    def _call(self, request: Callable[..., httpx2.Response], shape: type[Body]) -> Body | Failure:
        before = self.queries
        try:
            return shape.model_validate_json(request(cast_to=httpx2.Response).content)
        except ValidationError:
            return Failure("not in the OpenAI format")
        except OversizedBodyError:
            return Failure(f"larger than {MAX_BODY_BYTES // 2**20} MiB")
        except openai.APITimeoutError:
            return Failure("timed out", "timeout")
        except openai.APIConnectionError:
            return Failure("the connection failed", "outage")
        except OutOfBudgetError:
            end = self._out_of_budget()
        except openai.APIStatusError as error:
            status, host = error.status_code, self.address.host
            if status in (401, 402):
                end = f"{host} wants a valid API key (HTTP {status}). Put one for that server in {API_KEY}."
            elif 300 <= status < 400:
                end = f"{host} redirects (HTTP {status}), and keys follow no redirect. Give the final URL."
            elif status == 429 and self.queries - before <= RETRIES:
                end = f"{host} limits the rate of queries (HTTP 429), and asks for a long wait. Try later."
            else:
                passing = status in (408, 409, 429) or (status >= 500 and status != 501)
                return Failure(f"HTTP {status}", "outage" if passing else "refusal")
        # Raised out here, since the client's error holds the request and must not be chained.
        raise ClosedError(end)

    def _strike(self, route: _Route, failure: Failure) -> None:
        hangs = failure.kind == "timeout" and not route.works
        route.strikes += _STRIKES if hangs else 3 if failure.kind in ("outage", "timeout") else 1
        self.failures[f"/{route.path}: {failure.cause}"] += 1

    def _out_of_budget(self) -> str:
        return f"The budget of {self._http.budget:,} queries ran out. Raise it with --budget."

    def _choices(self) -> str:
        return f"Choose with --model among {listing(self._listed)}."


@contextmanager
def open_endpoint(url: str, model: str | None, budget: int, timeout: float | None) -> Iterator[Endpoint]:
    timeout = DEFAULT_TIMEOUT if timeout is None else timeout
    if budget < 1 or not 0 < timeout <= 3600:
        raise InputError("The budget must be 1 query or more, and the time-out above 0 and at most 3,600 s.")
    if model is not None and not (model.strip() and model.isprintable()):
        raise InputError("The name given with --model is blank or holds a control character.")
    address = Address.parse(url)
    with GuardedHttp(address.api_key(), budget) as http:
        # The client insists on a key. `GuardedHttp` sends none of the client's headers.
        client = openai.OpenAI(
            base_url=address.base_url,
            api_key="unused",
            http_client=http,
            max_retries=RETRIES,
            timeout=timeout,
        )
        endpoint = Endpoint(address, http, client, timeout)
        endpoint.find_model(model)
        yield endpoint
