"""float16 on real vLLM and ZeRO-3, on two ranks, against the float32 oracle."""

import json
import sys

import oracle
import pytest
import torch
from launching import SCRIPT, base_config, execute, resume_from, torchrun, trainings, with_options
from safetensors.torch import load_file, save_file
from tiny import make_model, read_jsonl, write_jsonl

import export
import train_grpo

FIRST = train_grpo._LossScale.FIRST
FLOAT16_GAP = 0.01  # of a gradient
# Two mini-batches a step. The second needs the previous policy's logprobs, which a repeat must leave alone.
TWO_UPDATES = ["grpo.train_global_batch_size=6", "loss.reference_policy_kl_penalty=0.1", "optimizer.lr=3e-4"]
CLIPPED = 0.05


@pytest.fixture(scope="module")
def launch(model, tmp_path_factory):
    kept = [*TWO_UPDATES, f"optimizer.max_grad_norm={CLIPPED}", "checkpoint.save_period=1", "checkpoint.keep_last=3"]
    jobs = {
        "calm": [*kept, "grpo.max_num_steps=1"],
        "overflowing": with_options(kept, overflows={1: 2, 6: 1}, growth=3),
        "resumed": lambda: with_options([*kept, resume_from(launch["overflowing"], 1)], overflows={6: 1}, growth=3),
        "in_float32": lambda: [*kept, resume_from(launch["overflowing"], 2), "model.dtype=float32"],
        # Without the loss scale this gradient would round to 0.
        "faint": ["model.lora={r: 4, lora_alpha: 16}", "grpo.normalize_rewards=none", "loss.normalization=constant"]
        + ["rewards.0.weight=1e-7", "optimizer.eps=1e-20", "loss.sequence_level_importance_ratios=true"],
        # As newer releases of transformers ask for by themselves.
        "float32_router": with_options(
            [f"model.name={model('deepseek-v3')}", "deepspeed.data_types.keep_in_fp32_modules=[gate.weight, _bias]"]
            + ["model.dtype=bfloat16", "optimizer.lr=3e-4"],
            flips=True,
        ),
    }
    common = [f"model.name={model('qwen2')}", "model.dtype=float16"]
    with trainings(torchrun(2), tmp_path_factory.mktemp("float16"), jobs, common=common) as launch:
        yield launch


def lines(run):
    return read_jsonl(run / "metrics.jsonl")


def stored(run, step, kind):
    checkpoint = train_grpo.Checkpoint(run / f"checkpoints/step_{step}")
    shapes = {name: torch.Size(shape) for name, shape in checkpoint.facts["shapes"].items()}
    return {name: checkpoint.read(f"{kind}/{name}", range(shape.numel())).view(shape) for name, shape in shapes.items()}


def test_repeated_updates_follow_the_oracle(launch):
    run = launch["overflowing"]
    updates = list(oracle.replay(run))
    gaps = [oracle.relative_error(seen["gradient"], expected.gradient) for expected, seen in updates]
    print(gaps, errors := [line["train/token_mult_prob_error"] for line in lines(run)])
    assert len(gaps) == 6 and max(gaps) < FLOAT16_GAP
    assert min(errors) > 1.0001 and max(errors) < 1.004
    for line in lines(run):
        norms = [oracle.flatten(update.gradient).norm().item() for update, _ in updates if update.step == line["step"]]
        assert line["train/grad_norm"] == pytest.approx(sum(norms) / 2, rel=FLOAT16_GAP)


def test_a_router_that_only_the_trainer_keeps_in_float32_is_checked_as_the_engine_rounds_it(launch):
    run = launch["float32_router"]
    assert len(lines(run)) == 3 and max(line["train/token_mult_prob_error"] for line in lines(run)) < 1.05
    noticed = json.loads((run / "flips.json").read_text())
    assert noticed["model.layers.1.mlp.gate.weight"] and all(noticed.values())


def test_the_scale_falls_after_an_overflow_and_grows_again(launch):
    found = [(line["train/overflow_repeats"], line["train/loss_scale"]) for line in lines(launch["overflowing"])]
    assert found == [(2, FIRST / 4), (0, FIRST / 2), (1, FIRST / 8)]


def test_a_repeat_counts_nothing_twice(launch):
    (calm,), repeated = lines(launch["calm"]), lines(launch["overflowing"])[0]
    assert (calm["train/overflow_repeats"], calm["train/loss_scale"]) == (0, FIRST)
    for name in ("updates", "trained_tokens", "judged_tokens", "token_mult_prob_error", "max_engine_prob_error"):
        assert repeated[f"train/{name}"] == calm[f"train/{name}"]
    for name in ("entropy", "approx_kl", "loss"):  # the second update has slightly other weights
        assert repeated[f"train/{name}"] == pytest.approx(calm[f"train/{name}"], rel=0.02)


def test_adam_gets_each_gradient_once_unscaled_and_clipped(launch):
    run = launch["overflowing"]
    updates = torch.load(run / "updates.pt")
    weights = updates[0]["weights"]
    adam = torch.optim.AdamW(weights.values(), lr=3e-4, weight_decay=0)
    for update in updates:
        for name, weight in weights.items():
            weight.grad = update["gradient"][name]
        assert torch.nn.utils.clip_grad_norm_(weights.values(), CLIPPED) > CLIPPED
        adam.step()
    torch.testing.assert_close(stored(run, 3, "weights"), weights, rtol=0, atol=1e-6)
    moments = {name: adam.state[weight]["exp_avg"] for name, weight in weights.items()}
    assert oracle.relative_error(stored(run, 3, "exp_avg"), moments) < 1e-5


def test_a_resumed_run_repeats_the_whole_one(launch):
    whole, resumed = launch["overflowing"], launch["resumed"]
    torch.testing.assert_close(stored(resumed, 3, "weights"), stored(whole, 3, "weights"), rtol=0, atol=0)
    assert [line["train/loss_scale"] for line in lines(resumed)[-2:]] == [FIRST / 2, FIRST / 8]


def test_an_export_is_the_runs_final_model(launch, tmp_path):
    run = launch["overflowing"]
    export.main([str(run), str(tmp_path / "model"), "--dtype", "float16"])
    exported, final = (
        {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
        for folder in (tmp_path / "model", run / "final")
    )
    torch.testing.assert_close(exported, final, rtol=0, atol=0)
    assert {tensor.dtype for tensor in final.values()} == {torch.float16}
    assert json.loads((run / "final/config.json").read_text())["dtype"] == "float16"


def test_a_run_resumes_in_another_dtype(launch):
    run = launch["in_float32"]
    line = lines(run)[-1]
    assert line["step"] == 3 and line["train/token_mult_prob_error"] < 1.0001
    assert "train/loss_scale" not in line and "loss_scale" not in train_grpo.Checkpoint(run).facts


def test_an_adapter_learns_from_faint_rewards_from_the_first_step(launch):
    run = launch["faint"]
    for samples in (run / "samples").iterdir():  # the oracle takes the rewards as weighted
        write_jsonl(samples, [row | {"rewards": {"spread": row["reward"]}} for row in read_jsonl(samples)])
    gaps = [oracle.relative_error(seen["gradient"], expected.gradient) for expected, seen in oracle.replay(run)]
    print(gaps)
    assert len(gaps) == 3 and max(gaps) < FLOAT16_GAP
    assert not any(line["train/overflow_repeats"] for line in lines(run))


def test_activations_that_overflow_are_blamed_on_the_dtype(tmp_path):
    file = make_model(tmp_path / "model") / "model.safetensors"
    save_file({name: tensor * (300 if "mlp" in name else 1) for name, tensor in load_file(file).items()}, file)
    settings = [f"model.name={file.parent}", "model.dtype=float16", f"output_dir={tmp_path / 'run'}"]
    result = execute(sys.executable, SCRIPT, "--config", base_config(tmp_path), *settings)
    assert result.returncode == 3 and "The likely cause is model.dtype=float16" in result.stdout, result.stdout[-3000:]
