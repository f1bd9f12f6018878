"""Range requests for one file of a Hub repo."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from threading import Event, Lock, Thread

from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx

from pree_hf.errors import HubError, ModelError
from pree_hf.models.hub_errors import keep_asking_hub
from pree_hf.models.source import Source
from pree_hf.tensors.base import Traffic

_MOST_REDIRECTS = 5
# A reply may take twice the client's time-out, and a second more for each so many bytes that it has brought.
_SLOWEST_BYTES_A_SECOND = 2**14
_EXPIRED = (400, 401, 403, 404, 410)


class ServerError(HubError, ModelError):
    """The file cannot be read from this server, though it may be sound."""


class RemoteFile:
    """Only requests to the Hub count towards its quota, so the signed link that it gives is used again."""

    def __init__(self, source: Source, path: str, label: str, traffic: Traffic) -> None:
        self._repo_id, self._label, self._traffic = source.name, label, traffic
        self._url = httpx.URL(hf_hub_url(source.name, path, revision=source.commit))
        self._token = source.hub_options.get("token")
        self._link: httpx.URL | None = None
        self._lock = Lock()
        # A mirror may list files without their sizes.
        asked = partial(get_hf_file_metadata, str(self._url), token=self._token)
        self.size = source.sizes.get(path) or keep_asking_hub(source.name, asked).size or 0

    def read(self, offset: int, length: int) -> bytes:
        return keep_asking_hub(self._repo_id, partial(self._read_in_time, offset, length))

    def _read_in_time(self, offset: int, length: int) -> bytes:
        """The library's time-outs start anew with each byte, so only a thread can bound the whole reply."""
        body, done, stopped, errors = bytearray(), Event(), Event(), list[Exception]()

        def receive() -> None:
            try:
                with closing(self._chunks(offset, length)) as chunks:
                    for chunk in chunks:
                        self._traffic.add(len(chunk))
                        body.extend(chunk)
                        if len(body) > length or stopped.is_set():
                            raise self._refusal("sent more than was asked for")
                if len(body) < length:
                    raise self._refusal("sent less than was asked for")
            except Exception as error:
                errors.append(error)
            done.set()

        Thread(target=receive, daemon=True).start()
        deadline = time.monotonic() + 2 * constants.HF_HUB_DOWNLOAD_TIMEOUT
        try:
            while (left := deadline + len(body) / _SLOWEST_BYTES_A_SECOND - time.monotonic()) > 0:
                if done.wait(left):
                    if errors:
                        raise errors.pop()
                    return bytes(body)
        finally:
            stopped.set()
        raise self._refusal("is too slow")

    def _chunks(self, offset: int, length: int) -> Generator[bytes, None, None]:
        if length == self.size:
            with self._following("GET", self._url) as response:
                yield from self._body(response, None)
            return
        span, expired = f"{offset}-{offset + length - 1}", None
        while True:
            link = self._locate(expired)
            with self._following("GET", link, Range=f"bytes={span}") as response:
                if expired or self._is_hub(link) or response.status_code not in _EXPIRED:
                    yield from self._body(response, f"bytes {span}/{self.size}")
                    return
            expired = link

    def _locate(self, expired: httpx.URL | None) -> httpx.URL:
        """Asked without a range, as the Hub's client does, so that the link holds for all of the file."""
        with self._lock:
            if self._link is None or self._link is expired:
                with self._following("HEAD", self._url) as response:
                    _raise_for_status(response)
                    self._link = response.next_request.url if response.next_request else response.url
            return self._link

    def _is_hub(self, url: httpx.URL) -> bool:
        return (url.scheme, url.host, url.port) == (self._url.scheme, self._url.host, self._url.port)

    @contextmanager
    def _following(self, method: str, url: httpx.URL, **more: str) -> Iterator[httpx.Response]:
        """The reply at the end of the redirects. A HEAD stops at one that leaves the Hub."""
        for _ in range(_MOST_REDIRECTS):
            headers = build_hf_headers(token=self._token if self._is_hub(url) else False)
            headers |= {"Accept-Encoding": "identity"} | more
            self._traffic.add(requests=1)
            with get_session().stream(
                method,
                url,
                headers=headers,
                follow_redirects=False,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            ) as response:
                onward = response.next_request
                if not onward or (method == "HEAD" and not self._is_hub(onward.url)):
                    yield response
                    return
            url = onward.url
        raise self._refusal("redirects without end")

    def _body(self, response: httpx.Response, content_range: str | None) -> Iterator[bytes]:
        _raise_for_status(response)
        if content_range and response.status_code != 206:
            raise self._refusal("ignores range requests")
        encoded = response.headers.get("Content-Encoding", "identity") != "identity"
        if encoded or response.headers.get("Content-Range") != content_range:
            raise self._refusal("sent other bytes than were asked for")
        return response.iter_raw()

    def _refusal(self, fault: str) -> ServerError:
        return ServerError(f"The server of {self._label} {fault}. Download the model, and give its folder.")


def _raise_for_status(response: httpx.Response) -> None:
    """From the headers alone, since the client would read a body of any length."""
    hf_raise_for_status(
        httpx.Response(response.status_code, headers=response.headers, request=response.request)
    )
