"""--check-cluster: whether the ranks of a job can work together, and how fast. It loads no model."""

from __future__ import annotations

import functools
import math
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import train_grpo
from train_grpo import ConfigError, GuardError, Ranks

GB = 1e9
REPEATS = 5
SLOW = 0.7  # of the median, below which a node or a GPU is named


def seconds_of(work: Callable[[], object], ranks: Ranks) -> float:
    """The median, after a first call that makes the connections."""
    times = []
    for _ in range(1 + REPEATS):
        ranks.fence()
        began = time.perf_counter()
        work()
        if ranks.gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
        ranks.advance()
    return median(times[1:])


def place(ranks: Ranks) -> str:
    return f"rank {ranks.rank} on {socket.gethostname()}"


def check_software(ranks: Ranks) -> Iterator[str]:
    device = torch.cuda.get_device_name() if ranks.gpu else "CPU"
    everyone = ranks.gather((place(ranks), train_grpo._versions() | {"device": device}))
    first_place, first = everyone[0]
    for other_place, other in everyone:
        for name in first | other:
            if first.get(name) != other.get(name):
                raise ConfigError(
                    f"{name} is {other.get(name)} for {other_place}, and {first.get(name)} for {first_place}."
                )
    yield f"Software: the same on all {ranks.size} rank(s), each with a {device}"


def slow_ones(speeds: Mapping[str, float], unit: str) -> Iterator[str]:
    usual = median(speeds.values())
    for where, speed in speeds.items():
        if speed < SLOW * usual:
            yield f"Warning: {where} reaches {speed:.3g} {unit}, where the median is {usual:.3g}."


def check_compute(ranks: Ranks) -> Iterator[str]:
    if ranks.gpu:
        matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device=ranks.device)
        tflops = 2 * len(matrix) ** 3 / seconds_of(lambda: matrix @ matrix, ranks) / 1e12
        speeds = dict(ranks.gather((place(ranks), tflops)))
        yield f"Compute: {median(speeds.values()):.0f} TFLOPS in a matrix product"
        yield from slow_ones(speeds, "TFLOPS")


def bandwidths(group: dist.ProcessGroup, ranks: Ranks) -> dict[str, float]:
    """GB/s into this rank, by collective. Every value that arrives is checked."""
    size, own = group.size(), group.rank()
    part = math.ceil((1 << 26 if ranks.gpu else 1 << 16) / size)
    numbers = torch.arange(size, dtype=torch.float32, device=ranks.device).repeat_interleave(part)
    sent = numbers + size * own  # names both its sender and its receiver
    whole, piece = torch.empty_like(sent), torch.empty_like(sent[:part])
    trials: dict[str, tuple[Any, Tensor, Tensor, Tensor | float]] = {
        "all-gather": (dist.all_gather_into_tensor, whole, sent[:part], size * numbers),
        "reduce-scatter": (dist.reduce_scatter_tensor, piece, numbers + own, size * own + size * (size - 1) / 2),
        "all-to-all": (dist.all_to_all_single, whole, sent, own + size * numbers),
    }
    speeds = {}
    for name, (collective, result, given, expected) in trials.items():
        ranks.phase = f"{name} over {size} ranks"
        seconds = seconds_of(functools.partial(collective, result.fill_(-1), given, group=group), ranks)
        if not (result == expected).all():
            raise GuardError(f"The {ranks.phase} gave wrong values to {place(ranks)}.")
        speeds[name] = sent.nbytes * (1 - 1 / size) / seconds / GB
    return speeds


def check_network(ranks: Ranks, flags: list[str]) -> Iterator[str]:
    """Adds to `flags` what the dry run takes of the results."""
    node_ranks = train_grpo._node_ranks(ranks)
    flags.append(f"--gpus-per-node {node_ranks}")
    scopes = []
    if node_ranks > 1:
        scopes.append(("Within a node", node_ranks, "--gpu-bandwidth"))
    if ranks.size > node_ranks:
        scopes.append(("Over all nodes", ranks.size, "--node-bandwidth"))
    for title, size, flag in scopes:
        everyone = ranks.gather((place(ranks), bandwidths(ranks._subgroup(size), ranks)))
        lowest = {name: min(speeds[name] for _, speeds in everyone) for name in everyone[0][1]}
        yield f"{title}: " + ", ".join(f"{name} {speed:.3g} GB/s" for name, speed in lowest.items())
        yield from slow_ones({f"the node of {where}": own["all-gather"] for where, own in everyone[::size]}, "GB/s")
        flags.append(f"{flag} {min(lowest['all-gather'], lowest['reduce-scatter']):.3g}")


def check_storage(ranks: Ranks, output_dir: Path) -> Iterator[str]:
    """As a checkpoint and a file of samples are written."""
    ranks.phase = "storage"

    def make_folder() -> str:
        try:
            output_dir.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix="cluster-check-", dir=output_dir)).name
        except OSError as error:
            raise ConfigError(f"output_dir: cannot write to {output_dir}: {error}") from error

    folder = output_dir / ranks.from_first(make_folder)
    try:
        blind = [where for where, sees in ranks.gather((place(ranks), folder.is_dir())) if not sees]
        if blind:
            raise ConfigError(f"output_dir: {blind[0]} does not see {output_dir}. Checkpoints need shared storage.")
        file, block = folder / str(ranks.rank), os.urandom(1 << 20)
        began = time.perf_counter()
        file.write_bytes(block * (64 if ranks.gpu else 1))
        train_grpo.flush(file)
        written = sum(ranks.gather(file.stat().st_size)) / (time.perf_counter() - began) / GB
        lines = [f"line {number}\n".encode() for number in range(16 * ranks.size)]
        own = {number: lines[number] for number in range(ranks.rank, len(lines), ranks.size)}
        train_grpo._write_lines_together(folder / "lines", own, ranks)
        if ranks.first and (folder / "lines").read_bytes() != b"".join(lines):
            raise ConfigError(f"output_dir: {output_dir} loses data when several nodes write to one file under locks.")
    finally:
        if ranks.first:
            shutil.rmtree(folder, ignore_errors=True)
    yield f"Storage: all ranks share {output_dir}, and together write {written:.3g} GB/s"


def check(ranks: Ranks, output_dir: Path) -> Iterator[str]:
    """Collective. The lines of the report, as they become known."""
    flags = [f"--dry-run --ranks {ranks.size}"]
    if ranks.gpu:
        flags.append(f"--gpu-gib {torch.cuda.mem_get_info()[1] / train_grpo.GIB:.3g}")
    yield from check_software(ranks)
    yield from check_compute(ranks)
    yield from check_network(ranks, flags)
    yield from check_storage(ranks, output_dir)
    yield f"The cluster works. To see what a step would cost on it, replace --check-cluster with:\n  {' '.join(flags)}"
