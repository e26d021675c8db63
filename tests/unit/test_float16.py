"""The loss scale, and what float16 refuses."""

import json
import math
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from dry_runs import dry_run
from samples import make_group
from tiny import make_questions

import train_grpo
from diagnosis import modes, verdict
from diagnosis.reference import Row
from train_grpo import ConfigError, GuardError, LossConfig, Policy, _LossScale

VOCABULARY, WIDTH = 150_000, 16


def head_gradients(dtype, normaliser, config, advantage=1.0, ranks=1):
    """Of the hidden states and the weight, from Policy.accumulate on one pack of a step, with only a head as model."""
    torch.manual_seed(0)
    linear = torch.nn.Linear(WIDTH, VOCABULARY, bias=False).half().to(dtype)
    head = train_grpo.ChunkedHead(linear, SimpleNamespace(vocab_size=VOCABULARY), 1.0, False)
    samples = make_group(0, 4, [20, 12])
    for sample, sign in zip(samples, (1, -1), strict=True):
        sample.advantage = sign * advantage
    hidden = (4 * torch.randn(32, WIDTH)).half().to(dtype).requires_grad_()
    zero = Mock(forward=lambda pack, *loss: head(hidden, pack.targets, *loss), backward=torch.Tensor.backward)
    policy = Mock(_zero=zero, _loss_scale=_LossScale(dtype), ranks=Mock(size=ranks))
    policy._loss_scale.fit(samples, config)
    Policy.accumulate(policy, train_grpo.Pack.build([samples], "cpu"), config, normaliser)
    return [tensor.grad.double() / (policy._loss_scale.factor or 1) for tensor in (hidden, head.weight)]


@pytest.mark.parametrize(
    ("normalization", "normaliser", "advantage", "ranks"),
    [
        ("token", 260_000, 1.0, 1),
        ("token", 32, 1.0, 64),
        ("sequence", 512, 1.0, 1),
        ("constant", 8_000_000, 1e-4, 8),
        ("token", 260_000, 1e5, 1),
    ],
)
def test_the_heads_gradient_is_float32s_at_the_first_scale(normalization, normaliser, advantage, ranks):
    config = LossConfig(normalization=normalization, use_importance_sampling_correction=False)
    ours, exact = (
        head_gradients(dtype, normaliser, config, advantage, ranks) for dtype in (torch.float16, torch.float32)
    )
    for found, expected in zip(ours, exact, strict=True):
        assert (found - expected).norm() < 2e-3 * expected.norm()


def test_a_loss_without_advantages_is_scaled_by_its_terms():
    samples, scale = make_group(0, 4, [5, 9]), _LossScale(torch.float16)
    for sample in samples:
        sample.advantage = 0.0
    scale.fit(samples, LossConfig(reference_policy_kl_penalty=1e-3, entropy_bonus=1e-3))
    assert scale.applied_to(1e-5) * 2e-3 == pytest.approx(scale.FIRST)


def test_all_packs_of_an_update_get_one_factor():
    scale = _LossScale(torch.float16)
    assert [scale.applied_to(1 / 8), scale.applied_to(1 / 16)] == [1, 0.5]


def update(scale, fits_at):
    """The scales that an update is tried at, if its gradient overflows above `fits_at`."""
    tried = []
    while True:
        tried.append(scale.applied_to(1.0))
        fits = tried[-1] <= fits_at
        try:
            scale.settle(1.0 if fits else math.inf, fits)
            return tried
        except train_grpo._Overflow:
            pass


@pytest.mark.parametrize("edge", [0.3, 5, 300])
def test_repeats_are_rare_and_the_scale_stays_near_the_edge(edge):
    scale = _LossScale(torch.float16)
    updates = [update(scale, edge) for _ in range(4000)]
    assert 0 < sum(len(tried) - 1 for tried in updates) <= 21
    assert min(tried[-1] for tried in updates[1000:]) > edge / 4


def test_a_spike_is_applied_and_does_not_leave_the_scale_low():
    scale = _LossScale(torch.float16)
    assert update(scale, 1e-3) == [4.0**-n for n in range(6)]
    assert update(scale, math.inf) == [0.25]


@pytest.mark.parametrize(("edge", "bound"), [(1e-5, _LossScale.LOWEST), (math.inf, _LossScale.HIGHEST)])
def test_the_scale_stays_within_its_bounds(edge, bound):
    scale = _LossScale(torch.float16)
    for _ in range(1500):
        update(scale, edge)
    assert scale.scale == bound


def test_at_the_floor_the_run_stops_and_would_save_the_scale_of_the_last_update():
    scale = _LossScale(torch.float16)
    update(scale, 0.5), update(scale, 0.5)
    with pytest.raises(GuardError, match="not finite even at a loss scale of 9.54e-07.* resume with bfloat16"):
        update(scale, 0)
    resumed = _LossScale(torch.float16)
    resumed.restore(json.loads(json.dumps(scale.checkpoint_facts())))
    assert (resumed.scale, resumed.clean_updates) == (0.25, 1)


def test_a_checkpoint_without_a_scale_gives_the_first():
    scale = _LossScale(torch.float16)
    scale.restore({"format": 1, "dtype": "bfloat16"})
    assert update(scale, math.inf) == [scale.FIRST]


def test_a_finite_gradient_that_the_guard_refuses_is_not_repeated():
    scale = _LossScale(torch.float16)
    scale.settle(1e9, is_applied=False)
    assert (scale.applied_to(1.0), scale.clean_updates) == (scale.FIRST, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_other_dtypes_are_neither_scaled_nor_repeated(dtype):
    scale = _LossScale(dtype)
    scale.fit(make_group(0, 4, [5, 9]), LossConfig())
    assert scale.applied_to(1 / 7) == 1 / 7
    scale.settle(math.inf, is_applied=False)
    assert scale.metrics(0) == scale.checkpoint_facts() == {}


def config_with(*overrides):
    return train_grpo.load_config(None, ["model.name=m", "data.train=d", *overrides])


def test_deepspeeds_own_loss_scaling_is_refused():
    with pytest.raises(ConfigError, match="deepspeed.fp16: remove it"):
        config_with("model.dtype=float16", "deepspeed.fp16.loss_scale=0")


@pytest.mark.parametrize("architecture", ["gemma2", "gemma3", "deepseek-v3"])
def test_a_dry_run_refuses_a_family_that_overflows(architecture, model, tmp_path):
    settings = [f"model.name={model(architecture)}", f"data.train={make_questions(tmp_path / 'rows.jsonl')}"]
    settings += [f"output_dir={tmp_path / 'run'}", "generation.max_new_tokens=16"]
    dry_run([*settings, "model.dtype=bfloat16"])
    with pytest.raises(ConfigError, match=f"model.dtype: {architecture.replace('-', '_')}.* cannot run in float16"):
        dry_run([*settings, "model.dtype=float16"])


def test_every_family_that_vllm_refuses_is_refused_first():
    from vllm.config.model import _FLOAT16_NOT_SUPPORTED_MODELS

    listed = train_grpo._refusals("refused_in_float16.yaml")
    # The list goes by a checkpoint's language model. vLLM 0.36 also names ShieldGemma 2.
    around_gemma3_text = {"gemma3"} | ({"shieldgemma2"} & _FLOAT16_NOT_SUPPORTED_MODELS.keys())
    assert _FLOAT16_NOT_SUPPORTED_MODELS.keys() - listed.keys() == around_gemma3_text


def test_a_weight_beyond_the_range_is_refused_by_name():
    def fill(dtype, *values):
        tensor, stored = torch.empty(2, dtype=dtype), Mock(get_tensor=lambda _: torch.tensor(values))
        train_grpo.fill_tensor(tensor, "norm.weight", Mock(), Mock(), {"norm.weight": stored})
        return tensor.tolist()

    assert fill(torch.float16, 65504.0, -math.inf) == [65504, -math.inf]
    assert fill(torch.bfloat16, 1.0, -(2.0**17)) == [1, -(2**17)]
    with pytest.raises(ConfigError, match=r"norm.weight has a value of 1.31e\+05"):
        fill(torch.float16, 1.0, -(2.0**17))


def test_a_merge_keeps_an_adapter_below_float16s_precision():
    torch.manual_seed(0)
    sizes = {(512, 256): 0.1, (8, 256): 0.003, (512, 8): 1e-4}
    base, down, up = (torch.randn(shape).mul(size).half() for shape, size in sizes.items())
    tensors = {"l.base_layer.weight": base, "l.lora_A.default.weight": down, "l.lora_B.default.weight": up}
    delta = 2 * up.double() @ down.double()

    def kept(merged):
        return ((merged.double() - base.double()) * delta).sum() / delta.square().sum()

    merged = train_grpo.merge_adapter(tensors, {"l": 2.0})["l.weight"]
    assert kept((base.double() + delta).half()) < 0.2
    assert merged.dtype == torch.float16 and kept(merged) == pytest.approx(1, abs=0.05)
    assert torch.equal(train_grpo.round_without_bias(base.float(), 0, torch.float16), base)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_nan_in_the_trainer_names_float16_if_it_is_on(dtype):
    config = config_with(f"model.dtype={dtype}")
    guard = train_grpo._Guard(Mock(config=config), Mock(), Mock(), Mock())
    with pytest.raises(GuardError) as of_logprobs:
        guard.check(Mock(reduce=lambda _: {"max_logprob_gap": math.nan}), [])
    with pytest.raises(GuardError) as of_loss:
        train_grpo._Updater.check_loss(Mock(config=config), math.nan)
    for raised in (of_logprobs, of_loss):
        assert ("The likely cause is model.dtype=float16" in str(raised.value)) == (dtype == "float16")


def test_the_diagnosis_does_not_take_an_overflow_for_rounding():
    nans = np.full(100, np.nan)
    rows = dict.fromkeys([modes.ENGINE, modes.TRAINER], Row(train_grpo.Sampling(1.0, 8), np.arange(100), nans, nans))
    (found,) = verdict.find_causes(modes.Evidence(100, 50, rows), config_with("model.dtype=float16"), Mock())
    assert (found.cause, found.cure, found.is_fault) == ("float16 overflow", "model.dtype=bfloat16", True)
