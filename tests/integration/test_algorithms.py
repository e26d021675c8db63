"""Every preset and axis of the objective on the real vLLM and ZeRO-3, against the oracle and against TRL."""

import itertools
import json
import statistics
import sys
from types import SimpleNamespace

import oracle
import pytest
import torch
import yaml
from launching import ROOT, SUPPORT, Launch, resume_from, torchrun, trainings, with_options
from routing import NextExperts
from tiny import STOP_IDS, make_tokenizer, read_jsonl

PRESETS = sorted(path.stem for path in (ROOT / "configs/algorithms").glob("*.yaml"))
OFF_POLICY = ["grpo.train_global_batch_size=5", "grpo.num_epochs=2", "optimizer.lr=5e-4"]
DRIFTING = [*OFF_POLICY, "loss.force_on_policy_ratio=true"]  # the engine's logprobs then are an older policy's
KL = ["loss.reference_policy_kl_penalty=0.3", "loss.use_on_policy_kl_approximation=true"]
TRUNCATED = ["generation.top_p=0.9", "generation.top_k=20"]
BOUNDS = ["loss.truncated_importance_sampling_ratio=1.1", "loss.truncated_importance_sampling_ratio_min=0.9"]
MASK = [*BOUNDS, "loss.truncated_importance_sampling_type=mask"]
DYNAMIC = ["grpo.use_dynamic_sampling=true"]
STOPS = ["a", "b", "c", "d", "z", "1", "2", "  ", "é"]
LIKE_TRL = {name: [f"--preset={name}", *OFF_POLICY] for name in PRESETS}
LIKE_TRL["gspo"] += ["optimizer.lr=2e-6"]  # or its narrow range would clip nearly all
LIKE_TRL["rloo"] += ["optimizer.lr=5e-5"]
LIKE_TRL["cispo"] += ["optimizer.lr=1e-3"]
LIKE_TRL["unbiased-kl"] = [*OFF_POLICY, *KL, "loss.entropy_bonus=0.05"]
AXES = {
    "dual-clip": [*OFF_POLICY, "loss.ratio_clip_c=1.3", "grpo.normalize_rewards=batch"],
    "k1": [*OFF_POLICY, *KL, "loss.reference_policy_kl_type=k1", "grpo.use_leave_one_out_baseline=true"],
    "k2": [*OFF_POLICY, *KL, "loss.reference_policy_kl_type=k2", "grpo.overlong_filtering=true"],
    "token-mask": [*DRIFTING, *MASK],
    "sequence-mask": [*DRIFTING, *MASK, "loss.sequence_level_correction=true"],
    "product-truncate": [*DRIFTING, *BOUNDS, "loss.sequence_level_correction=product"],
    "error-threshold": [*DRIFTING, "loss.seq_logprob_error_threshold=1.3"],
    "top-p-and-k": TRUNCATED,
    "top-p": ["generation.top_p=0.97", "generation.temperature=1.5"],
    "all-at-once": [
        *OFF_POLICY,
        *TRUNCATED,
        *KL,
        "loss.entropy_bonus=0.05",
        "loss.sequence_level_importance_ratios=true",
    ],
    "stop-strings": [f"generation.stop_strings={json.dumps(STOPS)}"],
    "dynamic": DYNAMIC,
    "penalty": [*DYNAMIC, "grpo.reward_shaping={overlong_buffer_length: 22, overlong_buffer_penalty: 0.5}"],
}
JOBS = LIKE_TRL | AXES
OBJECTIVES = SUPPORT / "example_objectives.py"
OWN = [
    *[
        *OFF_POLICY,
        f"grpo.advantage_function={OBJECTIVES}:above_the_shortest",
        "grpo.advantage_function.kwargs.scale=3",
    ],
    *[f"loss.function={OBJECTIVES}:pooled", "loss.function.uses_reference=true", "loss.function.uses_entropies=true"],
]
SAPO = [*OFF_POLICY, "loss.function=configs/objectives/sapo.py:loss", "loss.normalization=sequence"]
SAPO += ["loss.function.whole_sequences=false", "loss.function.skip_zero_advantages=true"]
FAMILIES = {"qwen3-moe": 4, "mixtral": 4, "granite-moe": 4, "deepseek-v3": 8, "olmoe": 4}  # and their experts
REWARDS = SUPPORT / "example_rewards.py"
ON_TWO_RANKS = [*PRESETS, "all-at-once", "sequence-mask", "stop-strings", "dynamic"]
CP2 = "model.context_parallel_size=2"
REPLAY = ["model.routing_replay=true", "model.activation_checkpointing=true"]


def contrary(model_folder, *overrides):
    return with_options([f"model.name={model_folder}", *overrides], contrary=True)


@pytest.fixture(scope="module")
def one_rank(model, tmp_path_factory):
    never = [*DYNAMIC, f'rewards=["{REWARDS}:spread", "{REWARDS}:constant"]', "grpo.dynamic_sampling_reward=constant"]
    jobs = JOBS | {
        "dynamic": [*DYNAMIC, "checkpoint.keep_every=1"],
        "dynamic-wide": [*DYNAMIC, "grpo.batch_multiplier=2.5"],
        "dynamic-bound": [*never, "grpo.dynamic_sampling_max_gen_batches=2"],
        "plain": [],
        "own": OWN,
        "sapo": SAPO,
    }
    jobs = {name: [f"model.name={model()}", *overrides] for name, overrides in jobs.items()}
    jobs["dynamic-resumed"] = lambda: [f"model.name={model()}", *DYNAMIC, resume_from(launch["dynamic"], 2)]
    jobs |= {f"contrary-{name}": contrary(model(name), *REPLAY) for name in FAMILIES}
    jobs["contrary-unreplayed"] = contrary(model("mixtral"), "guard.max_token_mult_prob_error=1000")
    with trainings(torchrun(1), tmp_path_factory.mktemp("one"), jobs) as launch:
        yield launch


@pytest.fixture(scope="module")
def two_ranks(model, tmp_path_factory):
    jobs = {name: [f"model.name={model()}", *JOBS[name], "packing.tokens=70"] for name in ON_TWO_RANKS}
    jobs["own"] = [f"model.name={model()}", *OWN, "packing.tokens=70"]
    jobs |= {f"{name}@cp2": [*jobs[name], CP2] for name in ("own", "all-at-once", "sequence-mask")}
    jobs["contrary-mixtral@cp2"] = contrary(model("mixtral"), *REPLAY, CP2)
    jobs["stop-strings@tp2"] = [*jobs["stop-strings"], "vllm.tensor_parallel_size=2"]
    jobs["stop-strings@pp2"] = [*jobs["stop-strings"], "vllm.pipeline_parallel_size=2"]
    jobs["contrary-mixtral@tp2"] = contrary(model("mixtral"), *REPLAY, "vllm.tensor_parallel_size=2")
    jobs["contrary-qwen3-moe@ep2"] = contrary(model("qwen3-moe"), *REPLAY, "vllm.expert_parallel_size=2")
    with trainings(torchrun(2), tmp_path_factory.mktemp("two"), jobs) as launch:
        yield launch


@pytest.fixture(scope="module")
def trl(one_rank, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")

    def describe(name):
        return {"run": str(one_rank[name]), "output": str(folder / name)}

    with Launch([sys.executable], SUPPORT / "trl_losses.py", folder, describe) as launch:
        yield launch


def series(folder, name):
    return [line[f"train/{name}"] for line in read_jsonl(folder / "metrics.jsonl")]


def samples(folder, steps=(1, 2, 3)):
    return [sample for step in steps for sample in read_jsonl(folder / f"samples/step_{step}.jsonl")]


def by_step(updates, value):
    return [statistics.mean(map(value, same)) for _, same in itertools.groupby(updates, lambda update: update["step"])]


def test_the_presets_are_the_documented_ones():
    assert PRESETS == ["cispo", "dapo", "dr_grpo", "grpo", "gspo", "rloo"]


@pytest.mark.parametrize("name", JOBS)
def test_loss_and_gradient_match_the_oracle(one_rank, name):
    replayed = list(oracle.replay(one_rank[name]))
    assert len(replayed) >= 3
    for expected, seen in replayed:
        wanted, got = oracle.flatten(expected.gradient), oracle.flatten(seen["gradient"])
        assert (got - wanted).norm() <= 2e-4 * wanted.norm()  # both are 0 where a mask takes all
    updates = [vars(expected) for expected, _ in replayed]
    assert series(one_rank[name], "loss") == pytest.approx(by_step(updates, lambda update: update["loss"]), abs=1e-4)
    assert all(1 <= error < 1.001 for error in series(one_rank[name], "token_mult_prob_error"))


@pytest.mark.parametrize(
    "folder", [("one_rank", "own"), ("two_ranks", "own"), ("two_ranks", "own@cp2")], indirect=True, ids="-".join
)
def test_a_users_advantages_and_loss_give_the_gradient_of_their_formulas(folder, monkeypatch):
    def read_rollout(*arguments, read=oracle.read_rollout):
        rollout = read(*arguments)
        for sample in rollout:
            group = [other for other in rollout if other["group"] == sample["group"]]
            shortest = min(group, key=lambda other: len(other["completion_ids"]))
            sample["expected_advantage"] = 3 * (sample["reward"] - shortest["reward"])
        return rollout

    def sample_losses(loss, advantage, new, old, sampled, whole, reference, entropy):
        losses = -advantage * (new - old).mean().exp() + 0.2 * (new - reference) ** 2 + 0.1 * entropy
        return losses, torch.zeros_like(new)

    config = yaml.safe_load((folder / "config.yaml").read_text())
    config["loss"]["entropy_bonus"] = 1  # only so that the oracle expects an update even without advantages
    monkeypatch.setattr(oracle, "yaml", SimpleNamespace(safe_load=lambda _: config))
    monkeypatch.setattr(oracle, "read_rollout", read_rollout)
    monkeypatch.setattr(oracle, "sample_losses", sample_losses)
    replayed = list(oracle.replay(folder))
    assert len(replayed) == 18 and any(not sample["advantage"] for sample in samples(folder))
    for expected, seen in replayed:
        assert oracle.relative_error(seen["gradient"], expected.gradient) < 2e-4
    updates = [vars(expected) for expected, _ in replayed]
    assert series(folder, "loss") == pytest.approx(by_step(updates, lambda update: update["loss"]), abs=1e-4)
    assert series(folder, "loss_function/spread") == pytest.approx(series(folder, "entropy"))


@pytest.mark.parametrize("name", [*LIKE_TRL, "sapo"])
def test_loss_and_gradient_match_trl(one_rank, trl, name):
    peer = torch.load(trl[name])
    for theirs, ours in zip(peer, torch.load(one_rank[name] / "updates.pt"), strict=True):
        wanted, got = oracle.flatten(theirs["gradient"]), oracle.flatten(ours["gradient"])
        assert (got - wanted).norm() <= 2e-4 * wanted.norm()
    assert series(one_rank[name], "loss") == pytest.approx(by_step(peer, lambda update: update["loss"]), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "metric"),
    [(name, "clip_fraction") for name in [*PRESETS, "dual-clip"]]
    + [(name, "truncated_importance_fraction") for name in ("token-mask", "sequence-mask", "product-truncate")]
    + [("error-threshold", "logprob_error_masked_fraction"), ("k2", "truncation_rate")]
    + [("all-at-once", "clip_fraction"), ("dapo", "tied_group_rate")],
)
def test_each_bound_bites_on_some_tokens_and_not_on_all(one_rank, name, metric):
    assert 0 < statistics.mean(series(one_rank[name], metric)) < 0.9


@pytest.mark.parametrize(
    "name",
    [*ON_TWO_RANKS, "stop-strings@tp2", "stop-strings@pp2", "contrary-mixtral@tp2", "contrary-qwen3-moe@ep2"]
    + ["all-at-once@cp2", "sequence-mask@cp2", "contrary-mixtral@cp2"],
)
def test_other_ranks_and_packs_give_the_same_samples_loss_and_gradients(one_rank, two_ranks, name):
    one, two = one_rank[name.partition("@")[0]], two_ranks[name]
    assert samples(one) == samples(two)
    assert series(two, "loss") == pytest.approx(series(one, "loss"), abs=1e-4)
    first, second = (torch.load(run / "updates.pt") for run in (one, two))
    assert len(first) == len(second)
    assert oracle.relative_error(second[0]["gradient"], first[0]["gradient"]) < 1e-5
    if "contrary" not in name:  # later weights differ by rounding, so each run has its own oracle
        for expected, seen in oracle.replay(two):
            wanted, got = oracle.flatten(expected.gradient), oracle.flatten(seen["gradient"])
            assert (got - wanted).norm() <= 2e-4 * wanted.norm()


def test_top_p_and_top_k_leave_no_gap_and_nothing_infinite(one_rank):
    lines = read_jsonl(one_rank["top-p-and-k"] / "metrics.jsonl")
    assert statistics.median(line["train/token_mult_prob_error"] for line in lines) < 1.001
    assert all(value is not None for line in lines for value in line.values())  # which stands for NaN and infinity
    assert series(one_rank["top-p-and-k"], "forced_token_fraction") == [0, 0, 0]
    assert lines[0]["train/approx_entropy"] < series(one_rank["plain"], "approx_entropy")[0] - 0.5
    assert "train/forced_token_fraction" not in read_jsonl(one_rank["plain"] / "metrics.jsonl")[0]


def test_a_completion_ends_at_its_first_stop_string(one_rank):
    tokenizer, cut_short = make_tokenizer(), 0
    for stopped, free in zip(samples(one_rank["stop-strings"], [1]), samples(one_rank["plain"], [1]), strict=True):
        ids = free["completion_ids"]
        ends = [n for n in range(1, len(ids) + 1) if any(stop in tokenizer.decode(ids[:n]) for stop in STOPS)]
        assert stopped["completion_ids"] == ids[: min(ends, default=None)]
        assert stopped["finish_reason"] == ("stop" if ends else free["finish_reason"])
        cut_short += bool(ends) and ids[ends[0] - 1] not in STOP_IDS and stopped["completion"].endswith(tuple(STOPS))
    assert cut_short >= 2


def test_dynamic_sampling_fills_each_batch_and_passes_over_no_prompt(one_rank):
    run = one_rank["dynamic"]
    draws = [draw for draw, _ in itertools.groupby(sample["group"] for sample in samples(run))]
    assert draws == list(range(len(draws))) and len(draws) > 9
    for step in (1, 2, 3):
        groups = [list(group) for _, group in itertools.groupby(samples(run, [step]), lambda sample: sample["group"])]
        tied = [len({sample["reward"] for sample in group}) == 1 for group in groups]
        assert [group[0].get("dropped", False) for group in groups] == tied
        assert tied.count(False) == 3 and not tied[-1]
        assert series(run, "reward")[step - 1] == pytest.approx(
            statistics.mean(s["reward"] for s in samples(run, [step]))
        )
    assert series(run, "epoch")[-1] == len(draws) / 12
    assert max(series(run, "dynamic_sampling_num_gen_batches")) > 1


def test_dynamic_sampling_depends_neither_on_the_round_size_nor_on_a_resume(one_rank):
    assert samples(one_rank["dynamic-wide"]) == samples(one_rank["dynamic"])
    assert series(one_rank["dynamic-wide"], "dynamic_sampling_num_gen_batches") == [1, 1, 1]
    assert samples(one_rank["dynamic"], [3])[0]["group"] > 6
    assert samples(one_rank["dynamic-resumed"], [3]) == samples(one_rank["dynamic"], [3])


def test_dynamic_sampling_stops_at_its_bound_and_still_checks_the_engine(one_rank):
    run = one_rank["dynamic-bound"]
    assert series(run, "dynamic_sampling_num_gen_batches") == [2, 2, 2]
    assert series(run, "dynamic_sampling_kept_groups") == series(run, "updates") == [0, 0, 0]
    assert all(1 <= error < 1.001 for error in series(run, "token_mult_prob_error"))
    said = (run.parent / "output.txt").read_text()
    assert "step 3 trains on 0 of 3 groups. After 2 rounds" in said and "no others differed in constant" in said


def test_the_length_penalty_is_no_signal_for_dynamic_sampling(one_rank):
    dropped = [sample for sample in samples(one_rank["penalty"]) if sample.get("dropped")]
    assert {sample["rewards"]["spread"] for sample in dropped} == {0.5}
    assert len({sample["reward"] for sample in dropped}) > 1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_trainer_replays_experts_that_it_would_not_choose(one_rank, family):
    run = one_rank[f"contrary-{family}"]
    routes = json.loads((run / "routes.json").read_text())
    assert routes["compared"] > 500 and routes["different"] == 0
    assert min(series(run, "routing_overruled_fraction")) > 0.9
    assert max(series(run, "token_mult_prob_error")) < 1.001
    with NextExperts(FAMILIES[family]):
        errors = [oracle.relative_error(seen["gradient"], expected.gradient) for expected, seen in oracle.replay(run)]
    assert len(errors) == 3 and max(errors) < 2e-4


@pytest.mark.pinned_vllm
def test_without_the_replay_other_experts_are_a_mismatch(one_rank):
    assert min(series(one_rank["contrary-unreplayed"], "token_mult_prob_error")) > 1.1
