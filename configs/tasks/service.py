"""What the rewards that call a service share: judge.py and sandbox.py."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

LogExtra = Callable[[str, list[str | None]], None]


def check_url(name: str, url: object) -> None:
    """An empty one would mean a client's default host, and a list is a column of the data that has the same name."""
    if not (isinstance(url, str) and url.startswith(("http://", "https://"))):
        raise ValueError(f"Set kwargs.{name} to your service's http:// or https:// address")


def describe(error: BaseException) -> str:
    cause = f" from {error.__cause__!r:.200}" if error.__cause__ else ""
    return f"{error!r:.500}{cause}"


def score_concurrently(
    name: str, score: Callable[..., float | None], columns: Sequence[Sequence[object]], log_extra: LogExtra | None
) -> list[float | None]:
    """A sample that fails gets NaN. Raising would make the trainer ask again for the whole group, one by one."""
    with ThreadPoolExecutor(len(columns[0])) as pool:
        calls = [pool.submit(score, *sample) for sample in zip(*columns, strict=True)]
    causes = [describe(error) if (error := call.exception()) else None for call in calls]
    for cause in dict.fromkeys(filter(None, causes)):
        print(f"The reward {name!r} returns nan: {cause}", flush=True)
    if log_extra and any(causes):
        log_extra(f"{name}_error", causes)
    return [math.nan if cause else call.result() for call, cause in zip(calls, causes, strict=True)]
