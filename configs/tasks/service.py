"""What the rewards that call a service share: judge.py and sandbox.py."""

import base64
import email.utils
import hashlib
import html
import importlib
import logging
import math
import random
import re
import ssl
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

LogExtra = Callable[[str, list[str | None]], None]
_T = TypeVar("_T")


def check_url(name: str, url: object) -> None:
    """An empty one would mean a client's default host, and a list is a column of the data that has the same name."""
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
    """A sample that fails gets NaN. Raising would make the trainer ask again for the whole group, one by one."""
    samples = list(zip(*columns, strict=True))
    calls = [_start(score, *sample) for sample in samples]
    causes = [describe(error) if (error := call.exception()) else None for call in calls]
    for cause in dict.fromkeys(filter(None, causes)):
        print(f"The reward {name!r} returns nan: {cause}", flush=True)
    if log_extra and any(causes):
        log_extra(f"{name}_error", causes)
    return [math.nan if cause else call.result() for call, cause in zip(calls, causes, strict=True)]


def _start(function: Callable[..., _T], *arguments: object) -> Future[_T]:
    """Call it in a daemon thread. A pool's threads would keep an interrupted process alive for a whole outage."""
    future = Future[_T]()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


# ============================================================ Secrets

_PIECE = 6  # so many characters in a row give part of a secret away
_secret_pieces: set[str] = set()
_secrets_lock = threading.Lock()
_CHARACTER = re.compile(r"(?:\\+u00|\\+x|%(?:25)*)(?P<code>[0-9a-fA-F]{2})|(?P<entity>&#?\w{2,6};)|\\*.", re.DOTALL)
_CLIENT_LOGGERS = ["openai._base_client", "urllib3.connection", "urllib3.connectionpool", "urllib3.util.retry"]
_CLIENT_LOGGERS += ["httpx", "httpx2", "httpcore.http11", "httpcore2.http11"]


def _unescaped(match: re.Match[str]) -> str:
    """The character that a match of _CHARACTER stands for, in Python, JSON, a URL or HTML."""
    if match["code"]:
        return chr(int(match["code"], 16))
    if match["entity"]:
        return html.unescape(match["entity"])[-1]
    return match[0][-1]


def _keep_secret(secret: str) -> None:
    """From now on, take it out of every message."""
    spellings = {secret, ascii(secret)[1:-1], quote(secret, safe=""), secret.replace(" ", "+")}
    spellings |= {"".join(map(_unescaped, _CHARACTER.finditer(spelling))) for spelling in spellings}
    with _secrets_lock:
        for spelling in filter(None, spellings):
            length = min(_PIECE, len(spelling))
            _secret_pieces.update(spelling[start : start + length] for start in range(len(spelling) - length + 1))
        for name in _CLIENT_LOGGERS:
            logging.getLogger(name).addFilter(_clean_record)


def _keep_url_secret(url: str) -> None:
    parts = urlsplit(url)
    user, password = parts.username or "", parts.password or ""
    secrets = [password or user]  # a user without a password is a token
    if user or password:  # as the Authorization header has them
        login = unquote(f"{user}:{password}")
        secrets += [base64.b64encode(login.encode(codec, "replace")).decode() for codec in ("utf-8", "latin-1")]
    secrets += [word for word in [user, *parts.path.split("/")] if len(word) >= 16]
    for parameter in parts.query.split("&"):
        name, _, value = parameter.partition("=")
        if len(value or name) >= 8 or re.search("key|token|secret|pass|sig|auth", name, re.IGNORECASE):
            secrets.append(value or name)
    for secret in filter(None, secrets):
        _keep_secret(secret)
        _keep_secret(unquote(secret))


def _without_secrets(text: str) -> str:
    """Pieces are looked for, and not whole secrets, since a server or a client may have cut one short."""
    with _secrets_lock:
        pieces = set(_secret_pieces)
    lengths = set(map(len, pieces))

    def hide(written: list[str], meant: str) -> str:
        hidden = set[int]()
        for length in lengths:
            for start in range(len(meant) - length + 1):
                if meant[start : start + length] in pieces:
                    hidden.update(range(start, start + length))
        for place in hidden:
            written[place] = "" if place - 1 in hidden else "***"
        return "".join(written)

    if not pieces:
        return text
    characters = list(_CHARACTER.finditer(text[:20_000]))  # an error page may be huge
    text = hide([match[0] for match in characters], "".join(map(_unescaped, characters)))
    return hide(list(text), text)


def _clean_record(record: logging.LogRecord) -> bool:
    """The HTTP clients log addresses, and headers that they cannot parse."""
    message = record.getMessage()
    if record.exc_info:
        message += "\n" + "".join(traceback.format_exception(*record.exc_info))
    record.msg, record.args, record.exc_info = _without_secrets(message), (), None
    return True


# ============================================================ The bound on requests


class _Tally:
    """Stands in for the job's store where there is one process."""

    def __init__(self) -> None:
        self.counts, self.lock = Counter[str](), threading.Lock()

    def add(self, key: str, amount: int) -> int:
        with self.lock:
            self.counts[key] += amount
            return self.counts[key]


def _open_store() -> Any:
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_initialized() and distributed.get_world_size() > 1):
        return _Tally()
    script = sys.modules["__main__"]  # usually the trainer, which an import would load a second time
    trainer = script if hasattr(script, "job_store") else importlib.import_module("train_grpo")
    return trainer.job_store()


class _Slots:
    """A semaphore over all ranks. Tickets are served in order, so a request that needs every slot gets its turn."""

    def __init__(self, url: str, count: int) -> None:
        self.count, self.store = count, _open_store()
        self.key = f"service/{hashlib.sha256(url.encode()).hexdigest()}/{count}"
        self.turn = threading.Lock()  # one thread of each rank has a ticket and polls
        self.freed_here = threading.Event()

    @contextmanager
    def hold(self, slots: int, heartbeat: Callable[[], None]) -> Iterator[None]:
        while not self.turn.acquire(timeout=0.5):
            heartbeat()
        try:
            ticket = self.store.add(f"{self.key}/taken", slots)
            while ticket - self.store.add(f"{self.key}/freed", 0) > self.count:
                heartbeat()
                self.freed_here.wait(0.02)
                self.freed_here.clear()
        finally:
            self.turn.release()
        try:
            yield
        finally:
            self.store.add(f"{self.key}/freed", slots)
            self.freed_here.set()


# ============================================================ Outages


class _Unavailable(Exception):
    """A fault that waiting may cure. A `busy` service works, and may well serve a small request but not this one."""

    def __init__(self, message: str, stalled: bool = False, busy: bool = False, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.stalled, self.busy, self.retry_after = stalled, busy, retry_after


def _raise_if_passing(error: Exception, status: int, headers: Mapping[str, str]) -> None:
    if status in (408, 409, 429) or (status >= 500 and status not in (501, 505)):
        message = f"Status {status}: {describe(error)}"
        raise _Unavailable(message, busy=status == 429, retry_after=_read_retry_after(headers)) from None


def _raise_unless_misconfigured(error: Exception, stalled: bool) -> None:
    """For a connection that failed. A bad certificate, or https:// for a plain server, stays as it is."""
    cause: BaseException | None = error
    while cause:
        if type(cause) in (ssl.SSLError, ssl.SSLCertVerificationError):
            return
        cause = cause.__cause__ or cause.__context__
    raise _Unavailable(describe(error), stalled=stalled) from None


def _read_retry_after(headers: Mapping[str, str]) -> float:
    """In seconds. It is 0 if there is none that makes sense."""
    value = headers.get("Retry-After", "")
    try:
        seconds = float(value) if value else float(headers.get("Retry-After-Ms", "0")) / 1000
    except ValueError:
        now = _read_date(headers.get("Date", "")) or time.time()  # the server's clock may differ from ours
        seconds = _read_date(value) - now
    return seconds if 0 < seconds < math.inf else 0.0


def _read_date(text: str) -> float:
    try:
        fields = email.utils.parsedate_tz(text)
        return email.utils.mktime_tz(fields) if fields else 0.0
    except (ValueError, OverflowError):
        return 0.0


@dataclass
class _Health:
    """What this process's requests have learnt about one service. Times are on the monotonic clock."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    probing: threading.Lock = field(default_factory=threading.Lock)
    users: int = 0  # requests that are in flight or waiting
    used_at: float = -math.inf
    down_since: float = math.inf  # the first fault since the last answer
    last_fault: str = ""
    stalled_at: float = -math.inf
    paused_until: float = -math.inf  # by Retry-After
    answers: int = 0
    recoveries: int = 0  # requests that failed and then got through
    failed_probes: int = 0
    announced: bool = False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self.lock:
            if not self.users and time.monotonic() - self.used_at > 60:  # it may have been up since, unseen
                self.down_since, self.announced = math.inf, False
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                self.used_at = time.monotonic()

    def note_answer(self, recovered: bool) -> None:
        with self.lock:
            self.answers += 1
            self.recoveries += recovered
            if time.monotonic() - self.down_since > 60:  # the end of a real outage, so the next is news
                self.announced = False
            self.down_since = math.inf

    def note_fault(self, fault: _Unavailable) -> None:
        with self.lock:
            now = time.monotonic()
            self.down_since, self.last_fault = min(self.down_since, now), str(fault)
            self.paused_until = max(self.paused_until, now + fault.retry_after)
            if fault.stalled:
                self.stalled_at = now


class _Suspicion:
    """Tells a request that the service cannot handle from one that meets an outage or a rate limit."""

    def __init__(self, health: _Health) -> None:
        self.health = health
        self.answers, self.recoveries, self.failed_probes = health.answers, health.recoveries, health.failed_probes
        self.strikes = 0  # faults in a row, between which the service answered another request
        self.first_strike_at = self.hopeful_at = time.monotonic()

    def note_fault(self) -> None:
        health, now = self.health, time.monotonic()
        if health.recoveries != self.recoveries:  # trying again works for others
            self.strikes, self.hopeful_at = 0, now
        elif health.failed_probes != self.failed_probes:
            self.strikes = 0
        elif health.answers != self.answers:
            self.strikes += 1
        if not self.strikes:
            self.first_strike_at = now
        self.answers, self.recoveries, self.failed_probes = health.answers, health.recoveries, health.failed_probes

    def is_confirmed(self, fault: _Unavailable) -> bool:
        # Rate limits are counted by the minute, so only time can show that a busy service will never take it.
        if self.strikes >= 2 and time.monotonic() - self.first_strike_at >= 120:
            return True
        return self.strikes >= 5 and not fault.busy


_slots: dict[tuple[str, int], _Slots] = {}
_health: dict[tuple[str, str], _Health] = {}
_services_lock = threading.Lock()


@dataclass
class _Service:
    """Sends one reward call's requests: within the job's bound, and again after a fault that may pass."""

    name: str
    url: str
    probe: Callable[[], object]  # a small request that a working service answers
    request_timeout: float
    max_retries: int | None
    max_outage: float
    max_in_flight: int
    heartbeat: Callable[[], None] | None
    model: str = ""  # one of a server's models can be down alone

    def __post_init__(self) -> None:
        if not (isinstance(self.max_in_flight, int) and self.max_in_flight >= 1):
            raise ValueError("Set kwargs.max_in_flight to a whole number, 1 or more")
        if not (isinstance(self.max_outage, int | float) and self.max_outage >= 0):
            raise ValueError("Set kwargs.max_outage to a number of seconds, 0 or more")
        if not (self.max_retries is None or (isinstance(self.max_retries, int) and self.max_retries >= 0)):
            raise ValueError("Set kwargs.max_retries to a whole number, 0 or more, or leave it out")
        self.beat = self.heartbeat or (lambda: None)
        url = self.url.rstrip("/")
        with _services_lock:
            if (url, self.max_in_flight) not in _slots:
                _slots[url, self.max_in_flight] = _Slots(url, self.max_in_flight)
            self.slots = _slots[url, self.max_in_flight]
            self.health = _health.setdefault((url, self.model), _Health())

    def ask(self, send: Callable[[], _T], slots: int = 1, is_answer: Callable[[_T], bool] = lambda _: True) -> _T:
        """What `send` returns. It raises _Unavailable to be tried again. `is_answer`: the reply shows good health."""
        with self.health.in_use():
            faults, suspicion = 0, None
            while True:
                try:
                    reply = self.attempt(send, slots)
                except _Unavailable as fault:
                    faults += 1
                    suspicion = suspicion or _Suspicion(self.health)
                    suspicion.note_fault()
                    self.raise_if_hopeless(fault, faults, suspicion)
                    self.announce(fault)
                    self.back_off(faults)
                    if self.max_retries is None and faults >= 2 and suspicion.answers == self.health.answers:
                        self.send_probe()
                else:
                    if is_answer(reply):
                        self.health.note_answer(recovered=faults > 0)
                    return reply

    @property
    def patience(self) -> float:
        """The seconds for which this outage is still waited out."""
        return min(self.max_outage, self.health.down_since + self.max_outage - time.monotonic())

    @property
    def is_given_up(self) -> bool:
        return self.max_retries is None and self.health.down_since + self.max_outage <= time.monotonic()

    def attempt(self, send: Callable[[], _T], slots: int) -> _T:
        with self.slots.hold(slots, self.beat):
            while (pause := min(self.health.paused_until - time.monotonic(), self.patience)) > 0:
                self.sleep(pause)
            # A service that is given up is still tried, in case it is back. But the queue must not stall on it in turn.
            if self.is_given_up and time.monotonic() - self.health.stalled_at < min(5, self.request_timeout):
                raise ConnectionError(f"Not sent, as the service is down: {self.health.last_fault}")
            self.beat()
            try:
                return self.send_in_time(send)
            except _Unavailable as fault:
                if fault.retry_after > self.max_outage:  # it cannot be honoured, and may be a mistake
                    fault.retry_after = 0.0
                self.health.note_fault(fault)
                raise

    def send_in_time(self, send: Callable[[], _T]) -> _T:
        """A client's time-out is for silence. A reply that trickles for ever would hold its slot for ever."""
        call, limit = _start(send), 4 * self.request_timeout
        if not wait([call], limit + 1).done:
            raise _Unavailable(f"The request timed out: its reply was not complete after {limit:g} s", stalled=True)
        return call.result()

    def raise_if_hopeless(self, fault: _Unavailable, faults: int, suspicion: _Suspicion) -> None:
        if self.max_retries is not None:
            if faults > self.max_retries:
                raise ConnectionError(f"No retry is left (max_retries): {fault}") from None
        elif self.is_given_up or time.monotonic() - suspicion.hopeful_at >= self.max_outage:
            raise ConnectionError(f"Gave up after {self.max_outage:g} s (max_outage): {fault}") from None
        elif suspicion.is_confirmed(fault):
            raise ConnectionError(f"The service answers other requests, but not this one: {fault}") from None

    def announce(self, fault: _Unavailable) -> None:
        with self.health.lock:
            is_news, self.health.announced = not self.health.announced, True
        if is_news:
            limit = f"{self.max_outage:g} s" if self.max_retries is None else f"{self.max_retries} retries"
            print(f"The reward {self.name!r} is waiting for its service, for up to {limit}: {fault}", flush=True)

    def back_off(self, faults: int) -> None:
        longest = min(30.0, 0.5 * 2 ** min(faults - 1, 10))
        pause = max(0.0, self.health.paused_until - time.monotonic())
        delay = pause + longest * random.SystemRandom().uniform(0.5, 1)  # leaves the seeded generator alone
        self.sleep(min(delay, self.patience) if self.max_retries is None else delay)

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.beat()
            time.sleep(min(left, 0.5))

    def send_probe(self) -> None:
        """When no other request is left, only this can show whether the service works."""
        if not self.health.probing.acquire(blocking=False):
            return
        try:
            self.attempt(self.probe, 1)
        except (_Unavailable, ConnectionError):
            self.health.failed_probes += 1
        except Exception:  # a refusal is an answer too
            self.health.note_answer(recovered=False)
        else:
            self.health.note_answer(recovered=False)
        finally:
            self.health.probing.release()
