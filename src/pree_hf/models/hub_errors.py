"""The Hub client's failures, each as one line that names the cause and the way out."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, TypeVar

from huggingface_hub import errors as hub
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from pree_hf.errors import HubError, PreeError
from pree_hf.progress import working

Answer = TypeVar("Answer")

# Seconds to wait after each refusal that names no time. The Hub counts calls in windows of 5 minutes.
_WAITS = (1, 10, 60)
_WINDOW = 300
_RETRY_WAITS = (0.5, 2)


class _ConnectionError(HubError):
    pass


class _RefusalError(HubError):
    status: int
    gated: bool
    missing: bool
    reset: int | None = None  # seconds until the quota is renewed, if it is used up


def ask_hub(repo_id: str, call: Callable[[], Answer], *, patient: bool = True) -> Answer:
    """Make a call that is safe to repeat, and wait out a rate limit. The client does so only for some."""
    for wait in _WAITS if patient else ():
        try:
            with explain_hub_errors(repo_id):
                return call()
        except _RefusalError as refusal:
            if not is_rate_limit(refusal):
                raise
            seconds = refusal.reset or wait
            # Even for a caller that wants no progress, to whom it would look like a hang.
            with working(f"Waiting {seconds} s for the Hub's rate limit"):
                time.sleep(seconds)
    with explain_hub_errors(repo_id):
        return call()


def keep_asking_hub(repo_id: str, call: Callable[[], Answer]) -> Answer:
    """As `ask_hub`, and again after a dropped connection or a server error."""
    for wait in _RETRY_WAITS:
        try:
            return ask_hub(repo_id, call)
        except (_ConnectionError, _RefusalError) as error:
            if isinstance(error, _RefusalError) and error.status < 500:
                raise
            time.sleep(wait)
    return ask_hub(repo_id, call)


def ask_hub_if_allowed(repo_id: str, call: Callable[[], Answer]) -> Answer | None:
    """None if there is no such thing, or this user may not see it."""
    try:
        return ask_hub(repo_id, call)
    except _RefusalError as refusal:
        if refusal.status in (401, 403, 404):
            return None
        raise


def is_rate_limit(error: HubError) -> bool:
    return refusal_of(error) == "rate limit"


def refusal_of(error: Exception) -> Literal["gated", "missing", "rate limit"] | None:
    """Why the Hub refused, if for one of these. It does not tell a private repo from a missing one."""
    if not isinstance(error, _RefusalError):
        return None
    if error.gated:
        return "gated"
    if error.status == 429:
        return "rate limit"
    return "missing" if error.missing else None


@contextmanager
def explain_hub_errors(repo_id: str) -> Iterator[None]:
    """Turn a failure of the Hub client into a `HubError`. Other errors pass unchanged."""
    try:
        yield
    except PreeError:
        raise
    except Exception as error:
        # The client wraps what went wrong in errors about its cache, so the first cause says the most.
        for cause in reversed(_causes(error)):
            if explanation := _explain(cause, repo_id):
                if isinstance(cause, httpx.TransportError | ConnectionError) and not isinstance(
                    cause, hub.OfflineModeIsEnabled
                ):
                    raise _ConnectionError(explanation) from None
                if not isinstance(cause, hub.HfHubHTTPError):
                    raise HubError(explanation) from None
                refusal, limit = _RefusalError(explanation), parse_ratelimit_headers(cause.response.headers)
                refusal.status = cause.response.status_code
                refusal.gated = isinstance(cause, hub.GatedRepoError)
                refusal.missing = isinstance(cause, hub.RepositoryNotFoundError) or refusal.status == 404
                if limit and not limit.remaining:
                    refusal.reset = min(limit.reset_in_seconds, _WINDOW) + 1
                raise refusal from None
        raise


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error.__cause__ else [error]


def _explain(error: BaseException, repo_id: str) -> str | None:
    match error:
        case hub.HFValidationError():
            return f"{repo_id} is not a valid repo id. Write it as owner/name."
        case hub.LocalTokenNotFoundError():
            return f"The Hub wants a token for {repo_id}. Log in with `hf auth login`."
        case hub.OfflineModeIsEnabled():
            return f"{repo_id} needs the Hub, but offline mode is on. Unset HF_HUB_OFFLINE."
        case hub.HfHubHTTPError():
            return _explain_refusal(error, repo_id)
        case httpx.TransportError() | hub.XetDownloadError() | ConnectionError():
            return (
                f"The connection to the Hub failed or dropped for {repo_id}. Check the network and run again."
            )
        case hub.LocalEntryNotFoundError() | hub.RevisionResolutionError() | hub.FileMetadataError():
            return f"{repo_id} is not in the cache and could not be fetched. Check the network and run again."
    return None


def _explain_refusal(error: hub.HfHubHTTPError, repo_id: str) -> str:
    status = error.response.status_code
    if isinstance(error, hub.GatedRepoError):
        cause, remedy = f"{repo_id} is gated", "Request access on its page, then run `hf auth login`."
    elif isinstance(error, hub.DisabledRepoError):
        cause, remedy = f"The Hub has disabled {repo_id}", "Use a copy in a folder."
    elif isinstance(error, hub.RevisionNotFoundError):
        cause, remedy = f"{repo_id} has no such revision", "Check the branch, tag or commit."
    elif isinstance(error, hub.RemoteEntryNotFoundError):
        cause, remedy = f"A file was not found in {repo_id}", "Check the repo and the revision."
    elif isinstance(error, hub.RepositoryNotFoundError) or status == 404:
        cause = f"{repo_id} was not found on the Hub, or is private"
        remedy = "Check the name, or log in with `hf auth login`."
    elif status == 401:
        cause, remedy = f"The Hub wants a valid token for {repo_id}", "Log in with `hf auth login`."
    elif status == 403:
        cause = f"The Hub denied permission for {repo_id}"
        remedy = "Use a token with the right access: `hf auth login`."
    elif status in (409, 412):
        cause, remedy = f"Another commit changed {repo_id} meanwhile", "Run again."
    elif status == 429:
        cause, remedy = f"The Hub's rate limit was reached for {repo_id}", "Wait a few minutes and run again."
    elif status >= 500:
        cause, remedy = f"The Hub had a server error for {repo_id}", "Run again later."
    else:
        cause = f"The Hub refused a request for {repo_id}"
        remedy = " ".join((error.server_message or "It gave no reason.").split())[:300]
    return f"{cause} (HTTP {status}). {remedy}"
