"""The two FP8 kernels that vLLM's CPU back end lacks. Its layers, its loader and its reload stay real."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

import train_grpo


def quantise(weight, scale=None):
    scale = (weight.abs().max().float() / torch.finfo(torch.float8_e4m3fn).max).clamp(min=1e-12).view(1)
    return (weight / scale).to(torch.float8_e4m3fn), scale


class Linear:
    def __init__(self, **_):
        pass

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, inputs, bias):
        return torch.nn.functional.linear(inputs, layer.weight.T.float() * layer.weight_scale, bias)


@contextmanager
def supplied(needed):
    if not needed or torch.cuda.is_available():
        yield
        return
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config
    from vllm.model_executor.layers.quantization.online import fp8
    from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig

    with (
        patch.object(train_grpo, "check_fp8_support"),
        patch.object(Fp8Config, "get_supported_act_dtypes", return_value=[torch.float32]),
        patch.object(OnlineQuantizationConfig, "get_supported_act_dtypes", return_value=[torch.float32]),
        patch.object(fp8.ops, "scaled_fp8_quant", quantise),
        patch.object(fp8, "init_fp8_linear_kernel", Linear),
    ):
        yield
