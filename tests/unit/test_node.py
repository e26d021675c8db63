"""What a rank makes of its node: host memory, its GPU, compile caches and the card's kernels."""

import asyncio
import math
import os
import socket
import threading
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock, patch

import psutil
import pytest
import torch

import train_grpo
from train_grpo import GIB

SHAPE = train_grpo.ModelShape(361_821_120, 47_185_920, 32, 960, 960, 320, 2560, 49152, 2)
DENSE, LATENT = SimpleNamespace(), SimpleNamespace(kv_lora_rank=512)


@pytest.fixture(autouse=True)
def own_environment():
    with patch.dict(os.environ):
        for name in ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            os.environ.pop(name, None)
        yield


def configured(*overrides):
    return train_grpo.load_config(None, ["model.name=a/b", "data.train=c/d", *overrides])


@pytest.mark.parametrize(
    ("variable", "cgroup_gib", "share_gib"),
    [("LOCAL_WORLD_SIZE", math.inf, 100), ("LOCAL_SIZE", math.inf, 100), ("LOCAL_WORLD_SIZE", 160, 20)],
)
def test_a_rank_plans_with_its_share_of_the_hosts_memory(monkeypatch, variable, cgroup_gib, share_gib):
    os.environ[variable] = "8"
    monkeypatch.setattr(psutil, "virtual_memory", lambda: Mock(available=800 * GIB))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80 * GIB, 80 * GIB))
    monkeypatch.setattr(train_grpo, "_cgroup_room", lambda: cgroup_gib * GIB, raising=False)
    trainer, budget = Mock(ranks=Mock(gather=lambda value: [value]), _inputs=Mock(max_length=512)), Mock()
    train_grpo.Trainer.plan_memory(trainer, budget)
    budget.plan.assert_called_once_with(80 * GIB, 512, share_gib * GIB)


def version_2(folder, limit, used=0, cached=0):
    stat = f"anon {used - cached}\nactive_file {cached // 2}\ninactive_file {cached // 2}\n"
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": used, f"{folder}/memory.stat": stat}


@pytest.mark.parametrize(
    ("membership", "files", "room"),
    [
        ("0::/", version_2(".", 1000, 300, 100), 800),  # a container
        ("0::/job/step", version_2("job", 1000, 300) | version_2("job/step", "max", 300), 700),  # Slurm
        ("0::/job/step", version_2("job", 1000, 900) | version_2("job/step", 500, 100), 100),
        ("0::/user", version_2("user", "max"), math.inf),
        (
            "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n0::/",  # version 1, with the container's group at the top
            {"memory/memory.limit_in_bytes": 1000, "memory/memory.usage_in_bytes": 600}
            | {"memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200\n"},
            600,
        ),
    ],
)
def test_the_tightest_cgroup_bounds_the_hosts_memory(tmp_path, membership, files, room):
    for name, content in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}".strip() + "\n")
    assert train_grpo._cgroup_room(tmp_path, tmp_path / "cgroup") == room


def test_the_users_code_runs_on_this_ranks_gpu_in_every_thread(monkeypatch):
    current = threading.local()  # as in CUDA
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(current, "device", device))
    os.environ["LOCAL_RANK"] = "3"

    def device():
        return getattr(current, "device", 0)

    async def on_the_loop():
        return device()

    loop = train_grpo.start_event_loop()
    with closing(train_grpo.Worker(lambda: loop)) as worker:
        calls = (device, on_the_loop, lambda: asyncio.to_thread(device))
        assert [train_grpo.call_in_thread(device, 30), *(worker.call(call, 30) for call in calls)] == [3] * 4
    loop.call_soon_threadsafe(loop.stop)


def caches_on(host, **variables):
    with patch.dict(os.environ, variables), patch.object(socket, "gethostname", lambda: host):
        for _ in range(2):  # a process may start several engines
            with train_grpo.lasting_compile_caches():
                from vllm import envs

                engine = envs.VLLM_CACHE_ROOT
        return [engine, os.environ["TRITON_CACHE_DIR"], os.environ["TORCHINDUCTOR_CACHE_DIR"]]


def test_nodes_that_share_a_home_have_compile_caches_of_their_own(tmp_path):
    os.environ.pop("VLLM_CACHE_ROOT", None)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path)
    for host in ("node0", "node1"):
        own = f"{tmp_path}/vllm/{host}"
        assert caches_on(host) == [own, f"{own}/train_grpo/triton", f"{own}/train_grpo/inductor"]
    named = {"VLLM_CACHE_ROOT": "a", "TRITON_CACHE_DIR": "b", "TORCHINDUCTOR_CACHE_DIR": "c"}
    found = caches_on("node0", **{name: f"{tmp_path}/{folder}" for name, folder in named.items()})
    assert found == [f"{tmp_path}/a/node0", f"{tmp_path}/b", f"{tmp_path}/c"]


def arguments_on(monkeypatch, capability, *overrides, model=None):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    config = configured(*overrides)
    plan = train_grpo.plan_memory(config, SHAPE, 1, 78 * GIB, 512)
    return train_grpo.engine_arguments(config, plan, True, *[model] if model else [])


@pytest.mark.parametrize(
    ("capability", "model", "overrides", "backend"),
    [
        ((10, 0), None, [], "FLASH_ATTN"),
        ((10, 3), DENSE, [], "FLASH_ATTN"),
        ((10, 0), LATENT, [], "CUTLASS_MLA"),
        ((10, 0), DENSE, ["vllm.kwargs.attention_config.backend=FLASHINFER"], "FLASHINFER"),
        ((10, 0), DENSE, ["vllm.kwargs.attention_backend=FLASHINFER"], None),  # vLLM refuses both at once
        *[(capability, DENSE, [], None) for capability in [(8, 0), (9, 0), (12, 0)]],
    ],
)
def test_a_b200_gets_attention_that_needs_no_nvcc(monkeypatch, capability, model, overrides, backend):
    arguments = arguments_on(monkeypatch, capability, *overrides, model=model)
    assert arguments.get("attention_config", {}).get("backend") == backend
    if backend:
        from vllm.config import AttentionConfig

        assert AttentionConfig(**arguments["attention_config"]).backend.name == backend


def test_flashinfer_is_tuned_only_for_those_who_ask_for_it(monkeypatch):
    assert arguments_on(monkeypatch, (9, 0)).get("enable_flashinfer_autotune") is False
    assert "enable_flashinfer_autotune" not in arguments_on(monkeypatch, (9, 0), "vllm.moe_backend=flashinfer_cutlass")


@pytest.mark.pinned_vllm
def test_the_warm_up_of_other_models_routers_is_skipped(monkeypatch):
    from vllm import envs
    from vllm.model_executor.kernels.linear.cute_dsl import ll_bf16
    from vllm.model_executor.warmup import kernel_warmup

    monkeypatch.setattr(ll_bf16, "is_available", lambda: True)
    monkeypatch.setattr(ll_bf16, "ll_bf16_gemm_kernel", kernel := Mock())
    monkeypatch.setattr(kernel_warmup, "_warmup_ll_bf16_router_gemm", kernel_warmup._warmup_ll_bf16_router_gemm)
    kernel_warmup._warmup_ll_bf16_router_gemm()
    train_grpo._skip_unused_kernels(configured())
    kernel_warmup._warmup_ll_bf16_router_gemm()
    assert kernel.warmup.call_count == 1
    assert not envs.VLLM_USE_FLASHINFER_SAMPLER and not envs.VLLM_USE_DEEP_GEMM
