"""Several NCCL ranks. Each has a card of its own where there are enough; otherwise they share (sharing.py)."""

import oracle
import pytest
import torch
from gpu_checks import BFLOAT16_GAP, GENTLE, OVERLAPPED, SHAPE, check_against_the_oracle
from launching import SUPPORT, base_config, deepspeed, drive, execute, resume_from, torchrun, two_nodes

import train_grpo

TP2, PP2 = "vllm.tensor_parallel_size=2", "vllm.pipeline_parallel_size=2"
EP2, EP4 = "vllm.expert_parallel_size=2", "vllm.expert_parallel_size=4"
UNCOMPILED = [*GENTLE, "model.compile=false"]
OFFLOADED = ["optimizer.offload=true", "model.offload=true", "loss.reference_policy_kl_penalty=0.1"]
CP2, CP4 = "model.context_parallel_size=2", "model.context_parallel_size=4"
RECOMPUTED = "model.activation_checkpointing=true"
NODE_SHARDS = "deepspeed.zero_optimization.zero_hpz_partition_size=2"
LAYOUTS = {
    "two_engines": (2, "qwen3", [*GENTLE, "vllm.sleep=true"]),
    "tp2": (2, "qwen3", [TP2, "optimizer.lr=3e-4", "vllm.sleep=true"]),
    "pp2": (2, "qwen3", [PP2, *UNCOMPILED, "vllm.sleep=true"]),
    "ep2_by_tp": (2, "qwen3-moe", [TP2, EP2, *UNCOMPILED, "vllm.sleep=true"]),
    "ep2_by_dp": (2, "qwen3-moe", [EP2, *UNCOMPILED, "vllm.sleep=true"]),
    "offloading": (2, "qwen3", [*OFFLOADED, *UNCOMPILED]),
    "lora_under_tp2": (2, "qwen3", [TP2, "model.lora={r: 8, lora_alpha: 16}", *UNCOMPILED]),
    "carry_over_under_tp2": (2, "qwen3", [TP2, "grpo.carry_over_steps=1", *UNCOMPILED]),
    "cp2_windows": (2, "gemma3", [CP2, RECOMPUTED, *GENTLE]),
    "cp2_experts_tp2": (2, "qwen3-moe", [CP2, TP2, "model.routing_replay=true", *GENTLE]),
    "cp2_lora": (2, "qwen3", [CP2, "model.lora={r: 8, lora_alpha: 16}", *OVERLAPPED, *GENTLE]),
    "overlapped": (2, "qwen3", [*OVERLAPPED, "loss.reference_policy_kl_penalty=0.1", *GENTLE]),
    "cp4": (4, "qwen3", [CP4, *UNCOMPILED]),
    "hpz": (4, "qwen3", [NODE_SHARDS, *OVERLAPPED, *UNCOMPILED]),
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


def test_a_checkpoint_moves_between_context_parallel_sizes_which_give_the_same_gradient(model, tmp_path):
    whole = [f"model.name={model('qwen3', **SHAPE)}", "packing.tokens=256", "checkpoint.keep_every=1", *GENTLE]
    runs = drive(torchrun(2), tmp_path, {"cp2": [*whole, CP2]}, env={})
    runs |= drive(torchrun(2), tmp_path, {"cp1": [*whole, resume_from(runs["cp2"], 2)]}, env={})
    check_against_the_oracle(runs["cp2"])
    assert len({(run / "samples/step_3.jsonl").read_bytes() for run in runs.values()}) == 1
    shared, alone = (torch.load(run / "updates.pt")[-1] for run in runs.values())
    torch.testing.assert_close(alone["weights"], shared["weights"], rtol=0, atol=0)
    print("CP 2 against CP 1", gap := oracle.relative_error(shared["gradient"], alone["gradient"]))
    assert gap < BFLOAT16_GAP / 4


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
