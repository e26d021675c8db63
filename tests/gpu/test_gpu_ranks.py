"""Several NCCL ranks. Each has a card of its own where there are enough; otherwise they share (sharing.py)."""

import oracle
import pytest
import torch
from gpu_checks import GENTLE, SHAPE, check_against_the_oracle
from launching import SUPPORT, base_config, deepspeed, drive, execute, torchrun, two_nodes

import train_grpo

TP2, PP2 = "vllm.tensor_parallel_size=2", "vllm.pipeline_parallel_size=2"
EP2, EP4 = "vllm.expert_parallel_size=2", "vllm.expert_parallel_size=4"
UNCOMPILED = [*GENTLE, "model.compile=false"]
OFFLOADED = ["optimizer.offload=true", "model.offload=true", "loss.reference_policy_kl_penalty=0.1"]
LAYOUTS = {
    "two_engines": (2, "qwen3", [*GENTLE, "vllm.sleep=true"]),
    "tp2": (2, "qwen3", [TP2, "optimizer.lr=3e-4", "vllm.sleep=true"]),
    "pp2": (2, "qwen3", [PP2, *UNCOMPILED, "vllm.sleep=true"]),
    "ep2_by_tp": (2, "qwen3-moe", [TP2, EP2, *UNCOMPILED, "vllm.sleep=true"]),
    "ep2_by_dp": (2, "qwen3-moe", [EP2, *UNCOMPILED, "vllm.sleep=true"]),
    "offloading": (2, "qwen3", [*OFFLOADED, *UNCOMPILED]),
    "lora_under_tp2": (2, "qwen3", [TP2, "model.lora={r: 8, lora_alpha: 16}", *UNCOMPILED]),
    "carry_over_under_tp2": (2, "qwen3", [TP2, "grpo.carry_over_steps=1", *UNCOMPILED]),
    "tp2_ep4": (4, "qwen3-moe", [TP2, EP4, *UNCOMPILED]),
    "tp2_pp2": (4, "qwen3", [TP2, PP2, *UNCOMPILED]),
}


@pytest.fixture
def dense(model):
    return [f"model.name={model('qwen3', **SHAPE)}", *UNCOMPILED]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_follows_the_float32_oracle(layout, model, tmp_path):
    ranks, architecture, overrides = LAYOUTS[layout]
    overrides = [f"model.name={model(architecture, **SHAPE)}", "packing.tokens=256", *overrides]
    check_against_the_oracle(drive(torchrun(ranks), tmp_path, {layout: overrides}, env={})[layout])


@pytest.mark.parametrize("launcher", [deepspeed, two_nodes], ids=lambda launcher: launcher.__name__)
def test_another_launcher_follows_the_float32_oracle(launcher, dense, tmp_path):
    command = deepspeed(2) if launcher is deepspeed else two_nodes()
    check_against_the_oracle(drive(command, tmp_path, {"run": dense}, env={})["run"])


def sabotaged(mishap, folder, *overrides):
    arguments = ["--config", base_config(folder), f"output_dir={folder}/run", "packing.tokens=64", *overrides]
    return execute(*torchrun(2), SUPPORT / "saboteur.py", mishap, *arguments, env={})


def test_after_a_rank_is_killed_the_run_resumes_on_another_number_of_ranks(dense, tmp_path):
    result = sabotaged("SIGKILL:training:3:1", tmp_path, *dense, "checkpoint.save_period=1")
    assert result.returncode and "Rank 1 on" in result.stdout and "died without a message" in result.stdout
    start = train_grpo.Checkpoint(tmp_path / "run")
    assert (start.step, start.facts["ranks"]) == (2, 2)
    (seen,) = torch.load(drive(torchrun(1), tmp_path, {"run": dense}, env={})["run"] / "updates.pt")
    end = train_grpo.Checkpoint(tmp_path / "run")
    assert (end.step, end.facts["ranks"]) == (3, 1)

    def stored(checkpoint, kind):
        shapes = {name: tensor.shape for name, tensor in seen["weights"].items()}
        return {
            name: checkpoint.read(f"{kind}/{name}", range(shape.numel())).view(shape) for name, shape in shapes.items()
        }

    before, first_moments, second_moments = (stored(start, kind) for kind in ("weights", "exp_avg", "exp_avg_sq"))
    torch.testing.assert_close(seen["weights"], before, rtol=0, atol=0)
    plain = {name: weight.clone() for name, weight in before.items()}
    adam = torch.optim.AdamW(plain.values(), lr=3e-4, weight_decay=0)
    for name, weight in plain.items():
        weight.grad = seen["gradient"][name]
        steps = torch.tensor(float(start.facts["updates"]))
        adam.state[weight] = {"step": steps, "exp_avg": first_moments[name], "exp_avg_sq": second_moments[name]}
    torch.nn.utils.clip_grad_norm_(plain.values(), 1.0)
    adam.step()
    ours, theirs = ({name: after[name] - before[name] for name in before} for after in (stored(end, "weights"), plain))
    print("resumed", gap := oracle.relative_error(ours, theirs))
    assert gap < 1e-3


def test_an_error_on_one_rank_saves_while_the_other_waits_in_nccl(dense, tmp_path):
    """The checkpoint after the error must lie one step of Adam beyond the periodic one."""
    result = sabotaged("out-of-memory:pack:4:1", tmp_path, *dense, "grpo.max_num_steps=5", "checkpoint.save_period=2")
    assert result.returncode and "Out of GPU memory" in result.stdout
    saved = train_grpo.saved_checkpoints(tmp_path / "run")
    assert list(saved) == [2, 3], result.stdout
    before, after = map(train_grpo.Checkpoint, saved.values())
    after.check_files(after.checksums)
    for name, shape in after.facts["shapes"].items():
        whole, count = range(torch.Size(shape).numel()), after.facts["updates"]
        mean, square = (after.read(f"{kind}/{name}", whole) for kind in ("exp_avg", "exp_avg_sq"))
        adams_step = -3e-4 * mean / (1 - 0.9**count) / ((square / (1 - 0.999**count)).sqrt() + 1e-8)
        change = after.read(f"weights/{name}", whole) - before.read(f"weights/{name}", whole)
        torch.testing.assert_close(change, adams_step, rtol=0, atol=1e-6)
        assert change.abs().max() > 1e-5
