"""A live program against the released patches of vLLM, on stand-ins for what needs a GPU. See released_usage.py."""

import os
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
from released_usage import has, raises

import train_grpo as tg


def check_cpu_patches():
    from vllm import _custom_ops
    from vllm.distributed.device_communicators.cpu_communicator import _CPUSHMDistributed as Collectives
    from vllm.model_executor.layers.fused_moe import cpu_fused_moe

    tg.check_vllm_build(False)
    with raises(tg.ConfigError, "CPU build"):
        tg.check_vllm_build(True)
    with patch.object(_custom_ops, "_supports_onednn", True):
        tg.keep_cpu_weights_unpacked()
        assert _custom_ops._supports_onednn is False
    with patch.object(Collectives, "make_group_name", staticmethod(str)):
        with tg.private_cpu_shared_memory(tg.Ranks()):
            assert Collectives.make_group_name("group").startswith("group-")
        assert Collectives.make_group_name("group") == "group"
    experts, recorded = SimpleNamespace(forward_monolithic=lambda x: cpu_fused_moe.select_experts(x=x)), []
    with patch.object(cpu_fused_moe, "select_experts", lambda x: (0.5, x + 1)):
        tg.record_cpu_routing(experts, recorded.append)
        assert experts.forward_monolithic(x=2) == (0.5, 3) and recorded == [3]


def check_compile_caches():
    with patch.dict(os.environ):
        for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            os.environ.pop(name, None)
        with tg.lasting_compile_caches():
            assert os.environ["TRITON_CACHE_DIR"].endswith("train_grpo/triton")
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = "moved by the engine"
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"].endswith("train_grpo/inductor")


def check_gpu_patches():
    class Kernel:
        def run(self, *args, **kwargs):
            return args, kwargs

    module = SimpleNamespace(_topk_log_softmax_kernel=(kernel := Kernel()))
    with patch.dict(sys.modules, {"vllm.v1.worker.gpu.sample.logprob": module}):
        tg.widen_logprob_kernel()
    assert kernel.run(1, BLOCK_SIZE=1024) == ((1,), {"BLOCK_SIZE": 16384, "num_warps": 16})
    full, partial = (SimpleNamespace(cg_mode=SimpleNamespace(name=mode)) for mode in ("FULL", "PIECEWISE"))
    backend = SimpleNamespace(get_name=lambda: "FLASH_ATTN")
    runner = SimpleNamespace(use_dcp=False, pcp_manager=None, lora_config=None, main_stream="main")
    runner.vllm_config, runner.model_state = SimpleNamespace(use_v2_model_runner=True), SimpleNamespace(rope_state=None)
    runner.attn_groups = [[SimpleNamespace(backend=backend)]]
    runner.cudagraph_manager = SimpleNamespace(dispatch=lambda requests, *_: full if requests <= 4 else partial)
    steps = tg.GraphSteps(runner)
    with patch("torch.cuda.current_stream", return_value="main"):
        assert steps.graph(4) is full and steps.graph(5) is None
    assert steps.runner is runner and tg.GraphSteps.suits(runner)
    backend.get_name = lambda: "FLASHINFER"
    assert not tg.GraphSteps.suits(runner)


def check_requantised_weights():
    def store(values):
        layer.weight = torch.nn.Parameter(values, requires_grad=False)

    def quantiser():
        return SimpleNamespace(process_weights_after_loading=lambda _: store(layer.weight.to(torch.float8_e4m3fn)))

    model, values = torch.nn.Sequential(layer := torch.nn.Module()), torch.tensor([0.3, 1.7])
    whole, rounded = (2, tg.fingerprint(values).item()), values.to(torch.float8_e4m3fn)
    assert tg.estimate_whole(model, "0.weight", values, 6) == (6, 3 * whole[1])
    store(rounded)
    layer.quant_method, other = quantiser(), quantiser()
    requantised = tg.Requantised(model)
    has(requantised, names=["0.weight"], taken={}, given={})
    requantised.observe(model, other, ["0.weight"], ["0.weight"])
    for method in (layer.quant_method, other):
        store(values)
        method.process_weights_after_loading(layer)
        has(requantised, taken={"0.weight": whole}, given={"0.weight": tg.fingerprint(rounded)})
        assert requantised.account_for(held := {"0.weight": rounded}) == ([("0.weight", whole)], []) and not held
    assert "0.weight" in requantised.account_for({"0.weight": rounded})[1][0]
