"""The settings that an FP8 engine refuses."""

import pytest

import train_grpo


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("vllm.quantization=int8", "should be 'fp8'"),
        ("vllm.kwargs.quantization=fp8", "set vllm.quantization=fp8"),
        ("model.dtype=float32", "need model.dtype=bfloat16"),
        ("loss.use_importance_sampling_correction=false", "needs loss.use_importance_sampling_correction"),
    ],
)
def test_settings_that_cannot_work_are_refused(override, message):
    with pytest.raises(train_grpo.ConfigError, match=message):
        train_grpo.load_config(None, ["model.name=m", "data.train=d", "vllm.quantization=FP8", override])


def test_a_cpu_is_refused():
    with pytest.raises(train_grpo.ConfigError, match="needs a GPU"):
        train_grpo.check_fp8_support(gpu=False)
