"""Real vLLM and real ZeRO-3 on the CPU, in float32, against the oracle. A few launches serve every test."""

import json
import re

import oracle
import pytest
import torch
from launching import SUPPORT, deepspeed, resume_from, torchrun, trainings, two_nodes, with_options
from tiny import ARCHITECTURES, STOP_IDS, read_jsonl, write_jsonl

import train_grpo

KL = ["loss.reference_policy_kl_penalty=0.5"]
SEVERAL = ["grpo.train_global_batch_size=5", "grpo.num_epochs=2", "loss.ratio_clip_max=0.28", "optimizer.lr=5e-4"]
SCHEDULE = ["optimizer.warmup_steps=1", "optimizer.decay=linear", "optimizer.weight_decay=0.1"]
VARIANTS = {
    "kl": KL,
    "unshared": ["packing.share_prompts=false"],
    "several": [*SEVERAL, *SCHEDULE, "model.activation_checkpointing=true"],
    "several+kl": SEVERAL + KL,
    "forced": [*SEVERAL, "loss.force_on_policy_ratio=true", "loss.truncated_importance_sampling_ratio=1.5"],
    "skip": [f'rewards=[{{name: "{SUPPORT}/example_rewards.py:flaky", on_error: skip, max_failure_rate: 0.9}}]'],
    "tied": [f"rewards={SUPPORT}/example_rewards.py:constant"],
    "offloaded": ["optimizer.offload=true", "model.offload=true", *KL],
    "mapped": [
        f"data.map={SUPPORT}/example_maps.py:wrap_answer",
        f"rewards={SUPPORT}/example_rewards.py:of_a_wrapped_answer",
    ],
    "one-prompt": ["grpo.num_prompts_per_step=1", "grpo.num_generations_per_prompt=5", "packing.tokens=1000"],
}
ON_TWO_RANKS = ["llama-tied", "gemma2", "qwen3-moe", "several+kl", "skip", "tied", "one-prompt", "offloaded"]
ON_TWO_RANKS += ["mapped"]
UNDER_DEEPSPEED = ["llama", "qwen2", "qwen3", "gemma3"]
# MODEL@LAYOUT. With one prompt, the second engine of a pair that shares experts has no request at all.
LAYOUTS_OF_TWO = ["llama@tp2", "phi@tp2", "gemma3@tp2", "llama-tied@pp2", "uneven@pp2", "windowed@pp2"]
LAYOUTS_OF_TWO += ["qwen3-moe@tp2", "granite-moe@pp2", "deepseek-v3@tp2"]
LAYOUTS_OF_TWO += ["qwen3-moe@tp2,ep2", "mixtral@ep2", "deepseek-v3@ep2", "moe-one-prompt@ep2"]
LAYOUTS_OF_TWO += ["several+kl@cp2", "gemma3@cp2", "deepseek-v3@cp2,tp2", "one-prompt@cp2"]
LAYOUTS_OF_FOUR = ["llama@tp2", "qwen2@tp4", "llama-tied@tp2,pp2"]
LAYOUTS_OF_FOUR += ["granite-moe@tp2", "qwen3-moe@tp2,ep4", "qwen3-moe@pp2,ep2"]
LAYOUTS_OF_FOUR += ["llama@cp4", "qwen3-moe@cp2,pp2"]  # with two key-value heads
ON_TWO_NODES = ["llama", "qwen3-moe"]
SIZES = {"tp": "vllm.tensor", "pp": "vllm.pipeline", "ep": "vllm.expert", "cp": "model.context"}
RELEASE_AT_ONCE = [
    f"deepspeed.zero_optimization.stage3_{limit}=0" for limit in ("param_persistence_threshold", "max_reuse_distance")
]
CP2, EVERY_STEP = "model.context_parallel_size=2", ["checkpoint.keep_every=1"]
AS_A_LARGE_MODEL = [*RELEASE_AT_ONCE, "optimizer.reduce_once=false"]
NODE_SHARDS = [*AS_A_LARGE_MODEL, "deepspeed.zero_optimization.zero_hpz_partition_size=2"]


@pytest.fixture(scope="module")
def jobs(model):
    by_architecture = {name: [f"model.name={model(name)}"] for name in ARCHITECTURES}
    # At the usual epsilon, Adam turns rounding in a gradient near 0 into a change of weights that tips its router.
    by_architecture["mixtral"] += ["optimizer.eps=1e-6"]
    windows = ("sliding_attention", "full_attention") * 2
    by_architecture |= {  # stages of two layers and one, with a cache so small that requests must wait for it
        "uneven": [f"model.name={model('llama', num_hidden_layers=3)}", "vllm.kv_cache_gib=0.001"],
        "windowed": [f"model.name={model('gemma3', num_hidden_layers=4, layer_types=windows)}"],
        "moe-one-prompt": by_architecture["qwen3-moe"] + VARIANTS["one-prompt"],
    }
    return by_architecture | {name: by_architecture["llama"] + overrides for name, overrides in VARIANTS.items()}


def in_layouts(jobs, names):
    def overrides(model, sizes):
        return jobs[model] + [f"{SIZES[size[:2]]}_parallel_size={size[2:]}" for size in sizes.split(",")]

    return {name: overrides(*name.split("@")) for name in names}


@pytest.fixture(scope="module")
def one_rank(jobs, two_ranks, tmp_path_factory):
    extra = {
        "faults": with_options(jobs["qwen2"], faults=True),
        "cp1 from cp2": lambda: [*jobs["llama"], resume_from(two_ranks["cp2 from cp4"], 2)],
        "other-seed": [*jobs["llama"], "seed=1", "data.shuffle=false"],
        "unshuffled": [*jobs["llama"], "data.shuffle=false"],
    }
    with trainings(torchrun(1), tmp_path_factory.mktemp("one"), jobs | extra) as launch:
        yield launch


@pytest.fixture(scope="module")
def two_ranks(jobs, four_ranks, tmp_path_factory):
    chosen = {name: [*jobs[name], "packing.tokens=100"] for name in ON_TWO_RANKS}
    chosen["one-prompt"] = jobs["one-prompt"]
    chosen["several"] = jobs["several"] + AS_A_LARGE_MODEL
    chosen["faults"] = with_options(jobs["qwen2"], faults=True)
    rows = [{"prompt": f"Q{number}", "answer": number} for number in range(train_grpo._LARGE_SOURCE_ROWS + 1)]
    chosen["large"] = [*jobs["mapped"], f"data.train={write_jsonl(tmp_path_factory.mktemp('large') / 'a.jsonl', rows)}"]
    chosen["cp2 from cp4"] = lambda: [*jobs["llama"], CP2, resume_from(four_ranks["llama@cp4"], 1), *EVERY_STEP]
    chosen["overridden"] = with_options([*jobs["llama"], "grpo.max_num_steps=1"], override=True)
    chosen["tp-faults"] = with_options([*jobs["qwen2"], "vllm.tensor_parallel_size=2"], faults=True)
    with trainings(torchrun(2), tmp_path_factory.mktemp("two"), chosen | in_layouts(jobs, LAYOUTS_OF_TWO)) as launch:
        yield launch


@pytest.fixture(scope="module")
def four_ranks(jobs, tmp_path_factory):
    chosen = in_layouts(jobs, LAYOUTS_OF_FOUR) | {"several+kl@hpz": jobs["several+kl"] + NODE_SHARDS}
    chosen["llama@cp4"] += EVERY_STEP
    chosen["hpz from cp4"] = lambda: [*jobs["llama"], *NODE_SHARDS, resume_from(launch["llama@cp4"], 1)]
    with trainings(torchrun(4), tmp_path_factory.mktemp("four"), chosen) as launch:
        yield launch


@pytest.fixture(scope="module")
def on_two_nodes(jobs, tmp_path_factory):
    with trainings(two_nodes(), tmp_path_factory.mktemp("nodes"), jobs) as launch:
        yield launch


@pytest.fixture(scope="module")
def under_deepspeed(jobs, tmp_path_factory):
    with trainings(deepspeed(2), tmp_path_factory.mktemp("deepspeed"), jobs) as launch:
        yield launch


SHARDED = [("two_ranks", name) for name in [*ON_TWO_RANKS, "several", *LAYOUTS_OF_TWO]]
SHARDED += [("four_ranks", name) for name in [*LAYOUTS_OF_FOUR, "several+kl@hpz"]]
SHARDED += [("on_two_nodes", name) for name in ON_TWO_NODES]
SHARDED += [("under_deepspeed", name) for name in UNDER_DEEPSPEED]
RUNS = [("one_rank", name) for name in [*ARCHITECTURES, *VARIANTS]] + SHARDED
LEARNING_RUNS = [run for run in RUNS if run[1] != "tied"]
# The fast tier's one launch: two engines with a reference and several updates a step, and one engine of two ranks.
SMOKE = [("two_ranks", "several+kl"), ("two_ranks", "llama@tp2")]


def runs(selection, smoke=()):
    cases = [pytest.param(run, marks=[pytest.mark.smoke] if run in smoke else []) for run in selection]
    return pytest.mark.parametrize("folder", cases, indirect=True, ids="-".join)


def metrics(folder):
    return read_jsonl(folder / "metrics.jsonl")


@runs(RUNS, SMOKE)
def test_trainer_and_engine_agree_at_every_step(folder):
    errors = [line["train/token_mult_prob_error"] for line in metrics(folder)]
    assert len(errors) == 3
    assert all(1 <= error < 1.001 for error in errors)


def test_both_ranks_read_a_large_source_from_its_cache(two_ranks):
    run = two_ranks["large"]
    assert len(list((run / "prompt_cache/train").glob("*.chunk"))) == 10
    assert [line["train/epoch"] for line in metrics(run)] == [3 * step / 20_001 for step in (1, 2, 3)]
    samples = read_jsonl(run / "samples/step_3.jsonl")
    assert len(samples) == 12 and all(sample["prompt"] == f"Q{sample['row'] - 1}" for sample in samples)
    assert max(oracle.relative_error(seen["gradient"], right.gradient) for right, seen in oracle.replay(run)) < 2e-4


@runs(LEARNING_RUNS, SMOKE)
def test_loss_and_gradient_match_the_padded_oracle(folder):
    replayed = list(oracle.replay(folder))
    assert len(replayed) >= 2
    for expected, seen in replayed:
        assert oracle.relative_error(seen["gradient"], expected.gradient) < 2e-4
    for line in metrics(folder):
        updates = [expected for expected, _ in replayed if expected.step == line["step"]]
        assert line["train/updates"] == len(updates)
        if updates:
            assert line["train/loss"] == pytest.approx(sum(u.loss for u in updates) / len(updates), abs=1e-4)
        if len(updates) == 1:
            assert line["train/entropy"] == pytest.approx(updates[0].entropy, abs=1e-4)
            assert line["train/grad_norm"] == pytest.approx(oracle.flatten(updates[0].gradient).norm().item(), rel=1e-3)


@runs(SHARDED)
def test_any_layout_gives_the_samples_and_gradient_of_one_rank(folder, one_rank):
    alone = one_rank[folder.name.partition("@")[0]]
    for step in (1, 2, 3):
        assert read_jsonl(folder / f"samples/step_{step}.jsonl") == read_jsonl(alone / f"samples/step_{step}.jsonl")
    ours, theirs = torch.load(folder / "updates.pt"), torch.load(alone / "updates.pt")
    assert len(ours) == len(theirs)
    if ours:
        assert oracle.relative_error(ours[0]["gradient"], theirs[0]["gradient"]) < 1e-5


@runs([("two_ranks", "cp2 from cp4"), ("one_rank", "cp1 from cp2"), ("four_ranks", "hpz from cp4")])
def test_a_checkpoint_moves_between_context_parallel_sizes(folder, four_ranks):
    unbroken = four_ranks["llama@cp4"]
    assert read_jsonl(folder / "samples/step_3.jsonl") == read_jsonl(unbroken / "samples/step_3.jsonl")
    ours, theirs = (torch.load(run / "updates.pt") for run in (folder, unbroken))
    assert len(ours) == (1 if "cp1" in folder.name else 2)
    assert oracle.relative_error(ours[-1]["gradient"], theirs[-1]["gradient"]) < 2e-4


def test_a_program_that_replaces_the_update_gets_the_samples_of_all_ranks_whole(two_ranks):
    run = two_ranks["overridden"]
    logged = [sample["completion_ids"] for sample in read_jsonl(run / "samples/step_1.jsonl")]
    assert json.loads((run / "given.json").read_text()) == logged and len(logged) == 12


@runs(SHARDED, SMOKE)
def test_each_sample_is_rewarded_once(folder):
    rewarded = [tuple(sample) for file in folder.glob("rewarded_by_*") for sample in json.loads(file.read_text())]
    logged = [sample for file in folder.glob("samples/*") for sample in read_jsonl(file)]
    assert len(rewarded) == len(set(rewarded)) == len(logged)


@runs([("one_rank", "granite-moe"), ("two_ranks", "granite-moe@pp2"), ("two_ranks", "deepseek-v3@ep2")])
def test_a_sync_never_has_the_whole_model_in_hand(folder):
    passes = json.loads((folder / "passes.json").read_text())
    assert 0 < passes["most elements alive in a sync"] < 0.7 * passes["elements"]  # of a model with two layers


@runs(
    [("one_rank", name) for name in ("several", "qwen2", "qwen3-moe", "granite-moe", "deepseek-v3", "offloaded")]
    + [("two_ranks", "several"), ("two_ranks", "offloaded")]
)
def test_the_export_holds_what_plain_adamw_makes_of_the_gradients(folder, model):
    scheduled = folder.name == "several"
    reference = oracle.load_model(model(folder.name if folder.name in ARCHITECTURES else "llama"))
    optimizer = torch.optim.AdamW(reference.parameters(), weight_decay=0.1 if scheduled else 0)
    for expected, seen in oracle.replay(folder):
        optimizer.param_groups[0]["lr"] = [5e-4, 5e-4, 5e-5][expected.step - 1] if scheduled else 3e-3
        for name, parameter in reference.named_parameters():
            parameter.grad = seen["gradient"][name]
        assert torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0) > 0
        optimizer.step()
    torch.testing.assert_close(oracle.load_model(folder / "final").state_dict(), reference.state_dict())


def test_sharing_prompts_saves_tokens_and_keeps_the_gradient(one_rank):
    runs = [one_rank["llama"], one_rank["unshared"]]
    shared, plain = (json.loads((run / "passes.json").read_text())["tokens"] for run in runs)
    assert shared < 0.8 * plain
    assert oracle.relative_error(*(torch.load(run / "updates.pt")[0]["gradient"] for run in runs)) < 1e-5


def test_the_runs_exercise_what_they_are_meant_to(one_rank):
    assert max(line["train/clip_fraction"] for line in metrics(one_rank["several"])) > 0.05
    assert max(line["train/truncated_importance_fraction"] for line in metrics(one_rank["forced"])) > 0.01
    assert metrics(one_rank["kl"])[-1]["train/kl"] > 0.01
    assert max(line["train/grad_norm"] for line in metrics(one_rank["qwen2"])) > 1, "clipping must bite"
    assert any(line["train/unscored_rate"] for line in metrics(one_rank["skip"]))
    samples = [s for step in (1, 2, 3) for s in read_jsonl(one_rank["llama"] / f"samples/step_{step}.jsonl")]
    assert any(token >= 261 for sample in samples for token in sample["completion_ids"]), "beyond the tokenizer"


@pytest.mark.parametrize(
    ("name", "previous", "reference"),
    [
        ("llama", False, False),
        ("kl", False, True),
        ("several", True, False),
        ("several+kl", True, True),
        ("forced", False, False),
    ],
)
def test_previous_and_reference_passes_are_skipped_independently(one_rank, name, previous, reference):
    passes = json.loads((one_rank[name] / "passes.json").read_text())
    assert ("previous" in passes, "reference" in passes, passes["models"]) == (previous, reference, 1 + reference)


def test_samples_without_an_advantage_are_not_trained_on(one_rank):
    skipped = 0
    for line in metrics(one_rank["llama"]):
        samples = read_jsonl(one_rank["llama"] / f"samples/step_{line['step']}.jsonl")
        assert line["train/completion_tokens"] == sum(len(s["completion_ids"]) for s in samples)
        assert line["train/trained_tokens"] == sum(len(s["completion_ids"]) for s in samples if s["advantage"])
        skipped += line["train/completion_tokens"] - line["train/trained_tokens"]
    assert skipped


@runs([("one_rank", "tied"), ("two_ranks", "tied")])
def test_a_rollout_of_ties_makes_no_optimizer_step(folder):
    assert torch.load(folder / "updates.pt") == []
    assert [(line["train/tied_group_rate"], line["train/updates"]) for line in metrics(folder)] == [(1, 0)] * 3


def test_every_end_token_of_the_checkpoint_stops_a_completion(one_rank):
    samples = [s for step in (1, 2, 3) for s in read_jsonl(one_rank["llama"] / f"samples/step_{step}.jsonl")]
    for sample in samples:
        *body, last = sample["completion_ids"]
        assert not set(body) & set(STOP_IDS)
        assert sample["finish_reason"] == ("stop" if last in STOP_IDS else "length")
    assert len({s["completion_ids"][-1] for s in samples if s["finish_reason"] == "stop"}) > 1


def test_another_seed_draws_other_samples(one_rank):
    first, second = (read_jsonl(one_rank[name] / "samples/step_1.jsonl") for name in ("unshuffled", "other-seed"))
    assert [sample["row"] for sample in first] == [sample["row"] for sample in second]
    assert len({tuple(sample["completion_ids"]) for sample in first + second}) >= 22


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("stale_tensor", ["model.layers.1.self_attn.qkv_proj.weight differs", "k_proj"]),
        ("two_values_off_by_one_bit", ["1 place", "model.layers.0.input_layernorm.weight differs"]),
        ("engine_drops_a_layer", ["1 place", "model.layers.0.input_layernorm.weight differs"]),
        ("trainer_omits_part_of_a_fused_tensor", ["model.layers.1.self_attn.qkv_proj.weight has 32,768 elements"]),
        ("trainer_works_during_generation", ["Rank 0 began a collective of the trainer", "request"]),
        ("missed_sync", ["a sync was missed"]),
        ("prefix_cache_kept", ["prefix cache"]),
        ("wrong_temperature", ["Trainer and engine disagree"]),
        ("wrong_temperature_with_tied_rewards", ["Trainer and engine disagree"]),
        ("one_engine_broken_and_tied", ["Trainer and engine disagree"]),
        ("nan_in_the_reference", ["reference's logprobs are NaN"]),
        ("nan_in_the_trainer", ["trainer's logprobs are NaN"]),
        ("infinite_gradient", ["gradient is not finite"]),
        ("huge_gradient", ["guard.max_grad_norm_ratio times the recent median", "not applied"]),
        ("nan_in_the_engine", ["engine returned logprobs that are NaN", "row"]),
    ],
)
@runs([("one_rank", "faults"), ("two_ranks", "faults")])
def test_a_planted_fault_stops_the_run_before_the_optimizer(folder, fault, words):
    outcomes = json.loads((folder / "faults.json").read_text())
    assert outcomes["healthy"] == {"error": None, "moved": True}
    assert not outcomes[fault]["moved"]
    for word in words:
        assert word in outcomes[fault]["error"]


@runs([("one_rank", "faults"), ("two_ranks", "faults")])
def test_a_gradient_spike_is_applied_with_a_warning_and_a_metric(folder):
    outcome = json.loads((folder / "faults.json").read_text())["large_gradient"]
    assert outcome["moved"] and not outcome["error"]
    assert any("times the recent median" in line for line in outcome["said"])
    assert outcome["train/grad_norm_spikes"] == 1 and 10 < outcome["train/grad_norm_ratio"] < 1000


def test_the_norm_ratio_is_over_the_median_of_earlier_updates(one_rank):
    lines = metrics(one_rank["llama"])
    first, second, third = (line["train/grad_norm"] for line in lines)
    ratios = [line["train/grad_norm_ratio"] for line in lines]
    assert ratios == pytest.approx([0, second / first, third / min(first, second)])
    assert [line["train/grad_norm_spikes"] for line in lines] == [0, 0, 0]


def test_the_broken_one_of_two_engines_is_named(two_ranks):
    error = json.loads((two_ranks["faults"] / "faults.json").read_text())["one_engine_broken_and_tied"]["error"]
    assert "on engine 1 (rank 1 on " in error and "engine 0" not in error


@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        ("stale_tensor", r"model.layers.1.self_attn.qkv_proj.weight differs"),
        ("one_rank_holds_a_wrong_input_layernorm", r"engine 0 .* 1 place.*layers.1.input_layernorm.weight differs"),
        ("one_rank_holds_a_wrong_qkv_proj", r"1 place.*layers.1.self_attn.qkv_proj.weight differs"),
        ("one_rank_holds_a_wrong_down_proj", r"1 place.*layers.1.mlp.down_proj.weight differs"),
        ("one_rank_gets_another_prompt", r"request \d+\.147\.2 \(row \d+\), rank 1 was given other input than rank 0"),
        ("one_rank_draws_another_token", r"request \d+\.147\.0 \(row \d+\), rank 1 drew another token than rank 0"),
    ],
)
def test_a_fault_on_one_rank_of_an_engine_is_named(two_ranks, fault, pattern):
    outcomes = json.loads((two_ranks["tp-faults"] / "faults.json").read_text())
    assert outcomes["healthy"] == {"error": None, "moved": True}
    assert not outcomes[fault]["moved"]
    assert re.search(pattern, outcomes[fault]["error"], re.DOTALL)
