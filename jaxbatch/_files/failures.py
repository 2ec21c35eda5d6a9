"""What the error of a server's client means. Each client has errors of its own."""

import email.utils
import re
import time
from collections.abc import Mapping
from typing import Any

from jaxbatch._files.file import FileFault

# gcsfs and pyarrow raise a plain `OSError`, and only its text tells the cause.
_REFUSAL = re.compile(
    r"^Forbidden|ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|PERMISSION_DENIED"
    r"|UNAUTHENTICATED|HTTP status 40[13]|Unable to locate credentials"
)


class Unreachable(FileFault, ConnectionError):
    """Requests to the server keep failing."""


class Silent(Unreachable):
    """The server accepts requests, but does not answer them."""


class Refused(FileFault, PermissionError):
    """The server will not serve this user."""


def is_refusal(error: BaseException) -> bool:
    status, _ = _reply(error)
    if status in (401, 403) or isinstance(error, PermissionError):
        return True
    return bool(_REFUSAL.search(str(error)))


def is_rationed(error: BaseException) -> bool:
    """Return whether the server has asked for fewer requests."""
    status, headers = _reply(error)
    return status == 429 or (status == 503 and "retry-after" in headers)


def seconds_to_wait(error: BaseException) -> float:
    """Return how long the server has asked to be left alone, or 0 if it has not said."""
    _, headers = _reply(error)
    retry_after = headers.get("retry-after", "").strip()
    if retry_after.isdecimal():
        return float(retry_after)
    date = email.utils.parsedate_tz(retry_after)
    if date:
        return max(email.utils.mktime_tz(date) - time.time(), 0)
    reset = re.search(r"\bt=(\d+)", headers.get("ratelimit", ""))  # This is the Hub's way.
    if reset:
        return float(reset[1])
    return 0


def _reply(error: BaseException) -> tuple[Any, dict[str, str]]:
    """Return the status and the headers of the reply that an error stands for, if it has them."""
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    if isinstance(response, Mapping):  # botocore, behind s3fs
        metadata = response.get("ResponseMetadata", {})
        status = metadata.get("HTTPStatusCode")
        headers = metadata.get("HTTPHeaders")
    elif response is not None:  # httpx, behind the Hub
        status = getattr(response, "status_code", None)
        headers = getattr(response, "headers", None)
    else:  # aiohttp or gcsfs
        status = vars(error).get("status") or vars(error).get("code")
        headers = getattr(error, "headers", None)
    return status, {name.lower(): value for name, value in (headers or {}).items()}
