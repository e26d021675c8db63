"""Decode bursts and carry-over, on the real vLLM."""

import json

import oracle
import pytest
import torch
from launching import resume_from, torchrun, trainings, with_options
from tiny import make_questions, read_jsonl

import train_grpo

STEPS, PROMPTS, BOUND = 4, 10, 2
WIDE = [
    f"grpo.num_prompts_per_step={PROMPTS}",
    f"grpo.max_num_steps={STEPS}",
    "optimizer.lr=3e-4",
    "packing.tokens=800",
]
CARRY = [f"grpo.carry_over_steps={BOUND}"]
KEPT = [*CARRY, "grpo.carry_over_kv_cache=true", "vllm.kwargs.block_size=32"]  # so that a prompt fills a block
# Prompts of 37 to 57 tokens take one block of the cache, and long samples a second.
CRAMPED = ["generation.max_new_tokens=199", "grpo.max_num_steps=1"]


@pytest.fixture(scope="module")
def one_rank(model, tmp_path_factory):
    folder, llama = tmp_path_factory.mktemp("one"), [f"model.name={model()}", *WIDE]
    rambling = [f"model.name={model('gemma3', vocab_size=3000)}", *WIDE, *CRAMPED]
    dynamic = [*llama, *CARRY, "grpo.use_dynamic_sampling=true", "generation.stop_strings=[a, é]"]
    rich = [*dynamic, f"model.name={model('qwen3-moe')}", "model.routing_replay=true"]
    routed = [f"model.name={model('qwen3-moe')}", *WIDE, "model.routing_replay=true", "generation.stop_strings=[a, é]"]
    recurrent = [f"model.name={model('lfm2')}", *WIDE]
    validation = json.dumps({"few": {"path": str(make_questions(folder / "few.jsonl", 3)), "temperature": 0}})
    jobs = {
        "bursts": llama,
        "single-steps": [*llama, "vllm.decode_steps=1"],
        "stopped": [*llama, "generation.stop_strings=[a, é]"],
        "public-stopped": with_options([*llama, "generation.stop_strings=[a, é]"], public=True),
        "public-kept": with_options([*llama, *KEPT], public=True),
        "routed-bursts": routed,
        "routed-single-steps": [*routed, "vllm.decode_steps=1"],
        "recurrent-bursts": recurrent,
        "recurrent-single-steps": [*recurrent, "vllm.decode_steps=1"],
        "cramped-bursts": [*rambling, "vllm.kv_cache_gib=0.0035"],
        "cramped-single-steps": [*rambling, "vllm.decode_steps=1", "vllm.kv_cache_gib=0.1"],
        "carry": [*llama, *CARRY, "checkpoint.keep_every=2"],
        "carry-rich": [*rich, "checkpoint.keep_every=2"],
        "carry-dynamic": dynamic,
        "carry-in-waves": [*llama, *CARRY, "grpo.num_prompts_per_step=2", "grpo.max_num_steps=6"],
        "turns": with_options([*llama, "generation.temperature=1", "grpo.max_num_steps=0"], turns=True),
        "carry-faults": with_options([*llama, *CARRY, "grpo.max_num_steps=1"], faults=True),
        "kept": [*llama, *KEPT, "checkpoint.keep_every=2"],
        "kept-rich": [*rich, *KEPT],
        "kept-validated": [*llama, *KEPT, "grpo={val_period: 2, val_at_start: false}", f"data.validation={validation}"],
        "kept-cramped": [*rambling, *KEPT, "vllm.kv_cache_gib=0.002", f"grpo.max_num_steps={STEPS}"]
        + ["vllm.kwargs.enable_prefix_caching=false"],  # the oracle could not tell what a pre-empted sample finds there
        "kept-far-ahead": [*llama, *KEPT, f"model.name={model(vocab_size=6000, max_position_embeddings=1024)}"]
        + ["grpo={num_prompts_per_step: 1, num_generations_per_prompt: 2, max_num_steps: 34, carry_over_steps: 31}"]
        + ["generation={max_new_tokens: 500, temperature: 1}", "vllm.kv_cache_gib=0.005", "seed=5"],
        "kept-faults": with_options([*llama, *KEPT, "grpo.max_num_steps=1"], faults=True),
        "carry-resumed": lambda: [*llama, *CARRY, resume_from(launch["carry"], 2)],
        "carry-hotter": lambda: [*llama, *CARRY, resume_from(launch["carry"], 2), "generation.temperature=1"],
        "carry-rich-resumed": lambda: [*rich, resume_from(launch["carry-rich"], 2)],
        "kept-resumed": lambda: [*llama, *KEPT, resume_from(launch["kept"], 2)],
    }
    with trainings(torchrun(1), folder, jobs) as launch:
        yield launch


@pytest.fixture(scope="module")
def two_ranks(model, one_rank, tmp_path_factory):
    llama = [f"model.name={model()}", *WIDE, *CARRY]
    jobs = {
        "engines": llama,
        "tensor": [*llama, "vllm.tensor_parallel_size=2"],
        "pipeline": [*llama, "vllm.pipeline_parallel_size=2"],
        "experts": [*llama, f"model.name={model('mixtral')}", "vllm.expert_parallel_size=2"],
    }
    jobs |= {f"kept-{name}": overrides + KEPT for name, overrides in jobs.items()}
    jobs["public-experts"] = with_options(jobs["kept-experts"], public=True)
    jobs["resumed"] = lambda: [*llama, resume_from(one_rank["carry"], 2)]
    with trainings(torchrun(2), tmp_path_factory.mktemp("two"), jobs) as launch:
        yield launch


LAYOUTS = ("engines", "tensor", "pipeline", "experts")
KEEPING = [("one_rank", "kept")] + [("two_ranks", f"kept-{name}") for name in LAYOUTS]
KEEPING += [("one_rank", "public-kept"), ("two_ranks", "public-experts")]
CARRYING = [("one_rank", "carry"), *(("two_ranks", name) for name in LAYOUTS), *KEEPING]


def samples(folder, step):
    return read_jsonl(folder / f"samples/step_{step}.jsonl")


def recorded(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def test_the_public_interfaces_give_the_same_samples(one_rank):
    public, usual = one_rank["public-stopped"], one_rank["stopped"]
    assert "extra decode steps" not in recorded(public, "passes") and recorded(public, "passes")["steps at once"] == 2
    assert (public / "logs/console.log").read_text().count("keeps to vLLM's public interfaces") == 1
    for line in read_jsonl(public / "metrics.jsonl"):
        assert samples(public, line["step"]) == samples(usual, line["step"])
        assert line["train/token_mult_prob_error"] < 1.001
    assert line["step"] == STEPS and any(
        sample["completion"].endswith("a") for step in range(1, STEPS + 1) for sample in samples(public, step)
    )


@pytest.mark.pinned_vllm
@pytest.mark.parametrize("kind", ["", "cramped-", "routed-", "recurrent-"])
def test_bursts_draw_the_tokens_of_single_steps(one_rank, kind):
    bursts, single = one_rank[f"{kind}bursts"], one_rank[f"{kind}single-steps"]
    assert recorded(bursts, "passes")["extra decode steps"] > 10 and "extra decode steps" not in recorded(
        single, "passes"
    )
    for line in read_jsonl(bursts / "metrics.jsonl"):
        assert samples(bursts, line["step"]) == samples(single, line["step"])
        assert line["train/token_mult_prob_error"] < 1.001
    if kind == "routed-":  # in float32 both routers choose alike, unless a token has another's routes
        assert recorded(bursts, "routes")["compared"] > 1000
        assert [line["train/routing_overruled_fraction"] for line in read_jsonl(bursts / "metrics.jsonl")] == [
            0
        ] * STEPS
    if kind == "cramped-":
        assert recorded(bursts, "passes")["preemptions"] and line["train/max_completion_length"] == 199


@pytest.mark.parametrize(
    "folder", [*CARRYING, ("one_rank", "kept-validated"), ("one_rank", "kept-cramped")], indirect=True, ids="-".join
)
def test_carried_tokens_are_corrected_for_the_weights_that_drew_them(folder):
    errors = [oracle.relative_error(seen["gradient"], expected.gradient) for expected, seen in oracle.replay(folder)]
    assert len(errors) == STEPS and max(errors) < 2e-4
    lines = read_jsonl(folder / "metrics.jsonl")
    assert any(abs(line["train/importance_weight"] - 1) > 1e-3 for line in lines)
    assert any(len(set(tokens)) > 1 for tokens in recorded(folder, "versions").values()), "some must span a sync"
    assert max(line["train/token_mult_prob_error"] for line in lines[: STEPS - BOUND]) < 1.001
    assert all(line.get("train/token_mult_prob_error", 1) < 1.001 for line in lines)


@pytest.mark.parametrize("folder", CARRYING, indirect=True, ids="-".join)
def test_every_prompt_is_trained_on_once_in_its_own_step_and_within_the_bound(folder):
    versions = recorded(folder, "versions")
    for step, line in enumerate(read_jsonl(folder / "metrics.jsonl")):
        draws = range(step * PROMPTS, (step + 1) * PROMPTS)
        assert [sample["group"] for sample in samples(folder, step + 1)] == [draw for draw in draws for _ in range(4)]
        ages = [step - version for draw in draws for index in range(4) for version in versions[f"{draw}.{index}"]]
        assert line["train/max_staleness"] == max(ages) <= BOUND
        assert line["train/staleness"] == pytest.approx(sum(ages) / len(ages))
        assert line.get("train/judged_tokens", 0) <= line["train/drawn_tokens"]
    rewarded = [tuple(sample) for file in folder.glob("rewarded_by_*") for sample in json.loads(file.read_text())]
    assert len(rewarded) == len(set(rewarded)) == STEPS * PROMPTS * 4


@pytest.mark.parametrize("folder", [*KEEPING, ("one_rank", "kept-rich")], indirect=True, ids="-".join)
def test_paused_samples_keep_their_cache_but_for_a_few(folder):
    readings, spanning = recorded(folder, "readings"), recorded(folder, "versions").items()
    read_again = [len(readings[name]) > 1 for name, versions in spanning if len(set(versions)) > 1]
    assert read_again.count(False) >= 5 and any(read_again)


def test_the_experts_of_a_kept_sample_are_replayed(one_rank):
    assert (routes := recorded(one_rank["kept-rich"], "routes"))["compared"] and routes["different"] == 0


@pytest.mark.parametrize(("name", "steps"), [("kept-cramped", STEPS), ("kept-far-ahead", 34)])
def test_when_the_cache_is_short_the_guard_judges_every_step_that_draws(one_rank, name, steps):
    passes = recorded(one_rank[name], "passes")
    assert passes["preemptions"] and passes["paused with a cache"]
    if train_grpo._is_tested("vllm"):  # the public interfaces do not say which requests were pre-empted
        assert "paused without a cache" not in passes
    lines = read_jsonl(one_rank[name] / "metrics.jsonl")
    drawing = [line for line in lines if line["train/drawn_tokens"]]
    assert len(lines) == steps and len(drawing) >= STEPS
    assert all(line["train/judged_tokens"] and 1 <= line["train/token_mult_prob_error"] < 1.001 for line in drawing)


def test_a_resume_reads_kept_samples_again_and_knows_what_the_guard_must_skip(one_rank):
    carried = train_grpo.Checkpoint(one_rank["kept"] / "checkpoints/step_2").carried()
    ends = [fields["stale_cache_end"] for fields in carried.values() if "stale_cache_end" in fields]
    assert 0 < len(ends) < len(carried) and all(isinstance(end, int) and end > 37 for end in ends)
    later = samples(resumed := one_rank["kept-resumed"], 3) + samples(resumed, 4)
    for (draw, index), fields in carried.items():
        begun = fields["token_ids"][fields["chosen"]].tolist()
        assert later[(draw - 2 * PROMPTS) * 4 + index]["completion_ids"][: len(begun)] == begun
    assert read_jsonl(resumed / "metrics.jsonl")[0]["train/token_mult_prob_error"] < 1.001


def test_the_bound_holds_with_dynamic_sampling_and_routing_replay(one_rank):
    run = one_rank["carry-dynamic"]
    lines = read_jsonl(run / "metrics.jsonl")
    assert 0 < max(line["train/max_staleness"] for line in lines) <= BOUND
    assert min(line["train/dynamic_sampling_num_gen_batches"] for line in lines) > 1
    assert (routes := recorded(one_rank["carry-rich"], "routes"))["compared"] and routes["different"] == 0
    errors = [oracle.relative_error(seen["gradient"], expected.gradient) for expected, seen in oracle.replay(run)]
    assert len(errors) == STEPS and max(errors) < 2e-4


@pytest.mark.parametrize("name", ["carry", "carry-rich"])
def test_a_resume_goes_on_with_the_carried_samples_bit_for_bit(one_rank, name):
    whole, resumed = one_rank[name], one_rank[f"{name}-resumed"]
    assert [samples(resumed, step) for step in (3, 4)] == [samples(whole, step) for step in (3, 4)]
    assert read_jsonl(resumed / "metrics.jsonl")[0]["train/stale_fraction"] > 0
    last = (torch.load(run / "updates.pt")[-1]["gradient"] for run in (whole, resumed))
    torch.testing.assert_close(*last, rtol=0, atol=0)


def test_other_engines_take_over_the_carried_samples(one_rank, two_ranks):
    carried = train_grpo.Checkpoint(one_rank["carry"] / "checkpoints/step_2").carried()
    later = samples(two_ranks["resumed"], 3) + samples(two_ranks["resumed"], 4)
    assert {bool(fields["finish_reason"]) for fields in carried.values()} == {True, False}
    for (draw, index), fields in carried.items():
        begun = fields["token_ids"][fields["chosen"]].tolist()
        assert later[(draw - 2 * PROMPTS) * 4 + index]["completion_ids"][: len(begun)] == begun


def test_samples_of_another_temperature_are_begun_anew(one_rank):
    assert read_jsonl(one_rank["carry-hotter"] / "metrics.jsonl")[0]["train/stale_fraction"] == 0


def test_a_step_whose_samples_are_ready_still_checks_the_engine(one_rank):
    lines = read_jsonl(one_rank["carry-in-waves"] / "metrics.jsonl")[:4]
    assert any(line["train/stale_fraction"] == 1 for line in lines)
    assert all(1 <= line["train/token_mult_prob_error"] < 1.001 for line in lines)


def test_the_reported_agreement_covers_the_training_pass_and_the_probe(one_rank):
    first = read_jsonl(one_rank["carry"] / "metrics.jsonl")[0]
    assert first["train/trained_tokens"] < first["train/judged_tokens"] <= first["train/trained_tokens"] + 8 * 24


def test_a_finished_sample_can_be_extended_past_tokens_of_others(one_rank):
    turns = recorded(one_rank["turns"], "turns")
    for before, after in zip(turns["before"], turns["after"], strict=True):
        assert after[: len(before)] == before and len(after) > len(before)
    assert turns["gap"] < 1e-3


@pytest.mark.parametrize("name", ["carry", "kept"])
def test_the_guard_still_trips_with_carry_over(one_rank, name):
    outcomes = recorded(one_rank[f"{name}-faults"], "faults")
    assert outcomes["healthy"] == {"error": None, "moved": True}
    assert "a sync was missed" in outcomes["missed_sync"]["error"]
    for fault in ("wrong_temperature", "only_the_training_pass_is_wrong"):
        assert "Trainer and engine disagree" in outcomes[fault]["error"] and not outcomes[fault]["moved"]
    assert not outcomes["missed_sync"]["moved"]
