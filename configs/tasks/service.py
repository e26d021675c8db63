"""Helpers for the rewards that call a service: judge.py and sandbox.py."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar
from urllib.parse import urlsplit

from service_secrets import _keep_url_secret, _without_secrets

LogExtra = Callable[[str, list[str | None]], None]
_Text = str | list[dict[str, Any]]  # a prompt or a completion: plain text, or chat messages
_T = TypeVar("_T")


def check_url(name: str, url: object) -> None:
    """Refuse anything but a valid http(s) address, and register its secrets for redaction.

    An empty address would select the client's default host. A list comes from a data column with the same name.
    """
    if not (isinstance(url, str) and url.startswith(("http://", "https://"))):
        raise ValueError(f"Set kwargs.{name} to your service's http:// or https:// address")
    if not _is_well_formed(url):  # a client's own message would quote it, password and all
        raise ValueError(f"kwargs.{name} is no valid address. Percent-encode any special characters in a password")
    _keep_url_secret(url)


def _is_well_formed(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0 and url.isprintable() and "\\" not in parts.netloc
    except ValueError:
        return False


def describe(error: BaseException) -> str:
    cause = f" from {_without_secrets(repr(error.__cause__)):.200}" if error.__cause__ else ""
    return f"{_without_secrets(repr(error)):.500}{cause}"


def score_concurrently(
    name: str, score: Callable[..., float | None], columns: Sequence[Sequence[object]], log_extra: LogExtra | None
) -> list[float | None]:
    """Call `score` on every sample, each in its own thread.

    A sample that fails gets NaN. Raising would make the trainer score the whole group again, one sample at a time.
    """
    samples = list(zip(*columns, strict=True))
    calls = [_start(score, *sample) for sample in samples]
    errors = [call.exception() for call in calls]
    causes = [describe(error) if error else None for error in errors]
    for cause in dict.fromkeys(filter(None, causes)):  # each distinct cause once
        print(f"The reward {name!r} returns nan: {cause}", flush=True)
    if log_extra and any(causes):
        log_extra(f"{name}_error", causes)
    return [math.nan if cause else call.result() for call, cause in zip(calls, causes, strict=True)]


def _start(function: Callable[..., _T], *arguments: object) -> Future[_T]:
    """Call `function` in a daemon thread. Pool threads would keep an interrupted process alive through an outage."""
    future = Future[_T]()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
