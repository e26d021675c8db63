"""What real steps send between CPU ranks, against the dry run's figures. Also the check of a cluster."""

import json
import re
import shutil

import pytest
from launching import (
    SCRIPT,
    SUPPORT,
    TESTS,
    base_config,
    execute,
    execute_together,
    torchrun,
    trainings,
    two_nodes,
    with_options,
)
from tiny import make_endless_model, read_jsonl, write_jsonl

LARGE = ["model.offload=true", "optimizer.reduce_once=false", "model.activation_checkpointing=true"]
LIMITS = {"param_persistence_threshold": 1000, "max_reuse_distance": 300_000, "max_live_parameters": 400_000}
LARGE += [f"deepspeed.zero_optimization.stage3_{limit}={value}" for limit, value in LIMITS.items()]
SEVERAL = ["grpo.train_global_batch_size=16", "loss.reference_policy_kl_penalty=0.1"]
JOBS = {
    "few packs": ["packing.tokens=1000", "grpo.max_num_steps=3"],  # ZeRO-3 learns the order of layers in two packs
    "many packs": ["packing.tokens=60"],
    "large": [*LARGE, *SEVERAL, "packing.tokens=100"],
    "hpz": [*LARGE, "packing.tokens=100", "deepspeed.zero_optimization.zero_hpz_partition_size=2"],
    "lora": [*LARGE, *SEVERAL, "model.lora={r: 4}", "optimizer.reduce_once=true", "packing.tokens=100"],
    "cp4 tp2": ["model.context_parallel_size=4", "model.activation_checkpointing=true", "vllm.tensor_parallel_size=2"],
}
KINDS = {  # the dry run's rows, and what is counted for them
    ("gathering weights", "the sync"): ("gather", "gather within a node"),
    ("reducing gradients",): ("reduction",),
    ("exchanging heads",): ("exchange",),
    ("generation",): ("engine",),
}


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")
    rows = [{"prompt": f"{chr(97 + n)} is the question", "answer": n} for n in range(24)]
    common = [
        f"model.name={make_endless_model(folder / 'model', num_hidden_layers=4)}",
        f"data.train={write_jsonl(folder / 'rows.jsonl', rows)}",
        f"rewards={SUPPORT}/example_rewards.py:never_tied",
        *["grpo.num_prompts_per_step=8", "grpo.max_num_steps=2", "generation.top_k=20", "optimizer.lr=1e-6"],
    ]
    jobs = {name: with_options(overrides, traffic=True) for name, overrides in JOBS.items()}
    with trainings(torchrun(4), folder, jobs, common=common) as launch:
        yield lambda name: json.loads((launch[name] / "traffic.json").read_text())


def totals(counts, what, kinds):
    return [sum(rank[what].get(kind, 0) for kind in kinds) for rank in counts["ranks"]]


@pytest.mark.parametrize("name", JOBS)
def test_a_step_sends_what_the_dry_run_says(four_ranks, name):
    counts = four_ranks(name)
    for rows, kinds in KINDS.items():
        for what, field in {"calls": "calls", "bytes": "into_gpu"}.items():
            expected = sum(counts["flows"][row][field] for row in rows)
            assert totals(counts, what, kinds) == pytest.approx([expected] * 4, rel=0.1), (rows, what)
    tabled = sum(flow["into_gpu"] for flow in counts["flows"].values())
    assert [sum(rank["bytes"].values()) for rank in counts["ranks"]] == pytest.approx([tabled] * 4, rel=0.1)


def test_the_traffic_of_a_model_that_fits_does_not_grow_with_its_packs(four_ranks):
    few, many = four_ranks("few packs"), four_ranks("many packs")
    assert (few["packs"], many["packs"]) == (1, 8)
    for what in ("calls", "bytes"):
        ours, theirs = (counts["ranks"][0][what] | {"host": 0} for counts in (few, many))
        assert ours == theirs and ours["reduction"]


def test_with_hpz_only_the_first_pass_and_the_sync_gather_across_nodes(four_ranks):
    counts = four_ranks("hpz")
    (across, *_), (within, *_) = (totals(counts, "bytes", [kind]) for kind in ("gather", "gather within a node"))
    assert across == pytest.approx(
        sum(counts["flows"][row]["into_node"] for row in ("gathering weights", "the sync")), rel=0.1
    )
    assert across == pytest.approx(2 * totals(counts, "bytes", ["reduction"])[0] / counts["packs"], rel=0.1)
    assert within > across


def test_a_ranks_cost_for_samples_is_the_same_on_two_ranks_and_on_eight(tmp_path):
    figures = []
    for ranks in (2, 8):
        result = execute(*torchrun(ranks), TESTS / "bench/sample_traffic.py", tmp_path / str(ranks), "--groups", 8)
        assert result.returncode == 0, result.stdout[-6000:]
        figures.append(json.loads(re.search(r"(?m)^\{.*", result.stdout)[0]))
        lines = read_jsonl(tmp_path / f"{ranks}/samples/step_1.jsonl")
        assert [line["group"] for line in lines] == sorted(list(range(8 * ranks)) * 8)
    two, eight = figures
    assert eight["received MiB"] < 1.25 * two["received MiB"] and eight["peak MiB"] < 1.25 * two["peak MiB"]
    assert eight["received MiB"] == pytest.approx(64 * 16384 * 17 / 2**20, rel=0.1), "the dry run's bytes a token"


def test_the_check_of_a_cluster_measures_both_networks_and_leaves_nothing(model, tmp_path):
    arguments = ["--config", base_config(tmp_path), f"model.name={model()}", f"output_dir={tmp_path / 'run'}"]
    first, second = execute_together(two_nodes(2), SCRIPT, *arguments, "--check-cluster")
    assert (first.returncode, second.returncode) == (0, 0), first.stdout + second.stdout
    assert "Within a node: all-gather" in first.stdout and "Over all nodes: all-gather" in first.stdout
    assert list((tmp_path / "run").iterdir()) == []
    flags = re.search(r"--dry-run --ranks 4 --gpus-per-node 2 --gpu-bandwidth (\S+) --node-bandwidth \S+", first.stdout)
    dry = execute(*torchrun(1), SCRIPT, *arguments, *flags[0].split())
    assert "on 2 node(s) of 2 GPUs" in dry.stdout and f"--gpu-bandwidth {flags[1]} " in dry.stdout, dry.stdout


def test_nodes_without_shared_storage_fail_the_check_and_still_train(model, tmp_path):
    """Each node has a folder of its own, and the second a copy of the model that lacks the weights."""
    arguments = ["--config", base_config(tmp_path), "model.name=model", "output_dir=run", "checkpoint.save_period=null"]
    homes = [tmp_path / "first", tmp_path / "second"]
    shutil.copytree(model(), homes[0] / "model")
    shutil.copytree(model(), homes[1] / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    first, second = execute_together(two_nodes(), SCRIPT, *arguments, "--check-cluster", folders=homes)
    assert first.returncode and second.returncode and re.search("rank 1 on .* does not see", first.stdout)
    first, second = execute_together(two_nodes(), SCRIPT, *arguments, "grpo.max_num_steps=1", folders=homes)
    assert (first.returncode, second.returncode) == (0, 0), first.stdout
    assert len((homes[0] / "run/samples/step_1.jsonl").read_bytes().splitlines()) == 12
