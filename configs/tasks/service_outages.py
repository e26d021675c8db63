"""Sends requests to a service, and waits out its outages."""

import email.utils
import math
import random
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from service import _start, describe
from service_slots import _Slots

_T = TypeVar("_T")


class _Unavailable(Exception):
    """A transient fault, so the request is worth retrying."""

    def __init__(self, message: str, stalled: bool = False, busy: bool = False, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.stalled = stalled  # the request timed out
        self.busy = busy  # the service works but is at its limit, so it may serve a small request and not this one
        self.retry_after = retry_after  # seconds


def _raise_if_transient(error: Exception, status: int, headers: Mapping[str, str]) -> None:
    """Raise _Unavailable if the HTTP status is one that a retry may fix."""
    if status in (408, 409, 429) or (status >= 500 and status not in (501, 505)):
        message = f"Status {status}: {describe(error)}"
        raise _Unavailable(message, busy=status == 429, retry_after=_read_retry_after(headers)) from None


def _raise_unless_misconfigured(error: Exception, stalled: bool) -> None:
    """Raise _Unavailable for a failed connection, unless the cause is a bad certificate or https:// to plain HTTP."""
    cause: BaseException | None = error
    while cause:
        if type(cause) in (ssl.SSLError, ssl.SSLCertVerificationError):
            return
        cause = cause.__cause__ or cause.__context__
    raise _Unavailable(describe(error), stalled=stalled) from None


def _read_retry_after(headers: Mapping[str, str]) -> float:
    """Return the Retry-After header in seconds, or 0 if it is missing or invalid."""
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
    paused_until: float = -math.inf  # from the Retry-After header
    answers: int = 0
    recoveries: int = 0  # requests that failed and then got through
    failed_probes: int = 0
    announced: bool = False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self.lock:
            if not self.users and time.monotonic() - self.used_at > 60:  # it may have recovered while unused
                self.down_since = math.inf
                self.announced = False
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
            if recovered:
                self.recoveries += 1
            if time.monotonic() - self.down_since > 60:  # a long outage has ended, so announce the next one
                self.announced = False
            self.down_since = math.inf

    def note_fault(self, fault: _Unavailable) -> None:
        with self.lock:
            now = time.monotonic()
            self.down_since = min(self.down_since, now)
            self.last_fault = str(fault)
            self.paused_until = max(self.paused_until, now + fault.retry_after)
            if fault.stalled:
                self.stalled_at = now


class _Suspicion:
    """Decides whether a request fails because the service cannot handle it, or because of an outage or rate limit."""

    def __init__(self, health: _Health) -> None:
        self.health = health
        self._copy_counts()
        self.strikes = 0  # faults in a row, between which the service answered another request
        self.first_strike_at = self.hopeful_at = time.monotonic()

    def _copy_counts(self) -> None:
        self.answers: int = self.health.answers
        self.recoveries: int = self.health.recoveries
        self.failed_probes: int = self.health.failed_probes

    def note_fault(self) -> None:
        health = self.health
        now = time.monotonic()
        if health.recoveries != self.recoveries:  # trying again works for others
            self.strikes = 0
            self.hopeful_at = now
        elif health.failed_probes != self.failed_probes:
            self.strikes = 0
        elif health.answers != self.answers:
            self.strikes += 1
        if not self.strikes:
            self.first_strike_at = now
        self._copy_counts()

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
    """Sends one reward call's requests, within the job's limit on requests in flight, and retries transient faults."""

    name: str
    url: str
    probe: Callable[[], object]  # a small request that a working service answers
    request_timeout: float
    max_retries: int | None
    max_outage: float
    max_in_flight: int
    heartbeat: Callable[..., None] | None
    model: str = ""  # one of a server's models can be down alone

    def __post_init__(self) -> None:
        if not (isinstance(self.max_in_flight, int) and self.max_in_flight >= 1):
            raise ValueError("Set kwargs.max_in_flight to a whole number, 1 or more")
        if not (isinstance(self.max_outage, int | float) and self.max_outage >= 0):
            raise ValueError("Set kwargs.max_outage to a number of seconds, 0 or more")
        if not (self.max_retries is None or (isinstance(self.max_retries, int) and self.max_retries >= 0)):
            raise ValueError("Set kwargs.max_retries to a whole number, 0 or more, or leave it out")
        self.beat = self.heartbeat or (lambda *_: None)
        url = self.url.rstrip("/")
        with _services_lock:
            if (url, self.max_in_flight) not in _slots:
                _slots[url, self.max_in_flight] = _Slots(url, self.max_in_flight)
            self.slots = _slots[url, self.max_in_flight]
            self.health = _health.setdefault((url, self.model), _Health())

    def ask(self, send: Callable[[], _T], slots: int = 1, is_answer: Callable[[_T], bool] = lambda _: True) -> _T:
        """Call `send` and return its reply, retrying while it raises _Unavailable.

        `is_answer` says whether a reply shows that the service is healthy.
        """
        with self.health.in_use():
            faults = 0
            suspicion = None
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
        """The seconds that are left before this outage exceeds max_outage."""
        return min(self.max_outage, self.health.down_since + self.max_outage - time.monotonic())

    @property
    def is_given_up(self) -> bool:
        return self.max_retries is None and self.health.down_since + self.max_outage <= time.monotonic()

    def attempt(self, send: Callable[[], _T], slots: int) -> _T:
        with self.slots.hold(slots, self.beat):
            self._wait_for_retry_after()
            # After max_outage the service is still tried, in case it is back. But not just after a time-out, or each
            # queued request would wait for its own time-out in turn.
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

    def _wait_for_retry_after(self) -> None:
        while True:  # another request may extend the pause meanwhile
            pause = min(self.health.paused_until - time.monotonic(), self.patience)
            if pause <= 0:
                return
            self.sleep(pause)

    def send_in_time(self, send: Callable[[], _T]) -> _T:
        """Limit the request's total time. A client's time-out covers only silence, and not a reply that trickles."""
        call = _start(send)
        limit = 4 * self.request_timeout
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
            is_news = not self.health.announced
            self.health.announced = True
        if is_news:
            limit = f"{self.max_outage:g} s" if self.max_retries is None else f"{self.max_retries} retries"
            news = f"The reward {self.name!r} is waiting for its service, for up to {limit}: {fault}"
            print(news, flush=True)
            self.beat(news)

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
        """Send a small request. When no other request is left, only this can show whether the service works."""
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
