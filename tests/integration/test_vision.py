"""Tiny vision-language models on the real vLLM and DeepSpeed, against transformers' whole model and its processor."""

import json
import sys

import oracle
import pytest
import torch
from diagnoses import diagnoses, report_of
from launching import ROOT, SUPPORT, execute, resume_from, torchrun, trainings, with_options
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import read_jsonl
from transformers import AutoModelForImageTextToText, AutoProcessor
from vision_models import CONFIGS, FIRST_ID, make_rows, make_vision_model

import train_grpo

EXAMPLES = SUPPORT / "example_vision.py"
TRAINED = "model.vision.train=true"
ON_TWO_RANKS = ["smolvlm", "qwen2.5-vl", "qwen3.5", "gemma3", "gemma4"]
SHARING_PACKS = ["qwen3-vl", "gemma3"]
DRAWN = ["grpo={num_prompts_per_step: 30, max_num_steps: 3}", "generation.max_new_tokens=4"]
TURNS = ["generation.max_new_tokens=200", "environment.max_turn_tokens=8", "logger.sample_fields=prompt_ids"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """All six rows make a step, and fit into one pack."""
    folder = tmp_path_factory.mktemp("vision")
    rows = make_rows(folder)

    def overrides(name, *more):
        if not (folder / name).exists():
            make_vision_model(folder / name, name)
        data = [f"data.train={rows}", "data.shuffle=false", "model.vision.max_pixels=1500", "packing.tokens=4096"]
        steps = "grpo={num_prompts_per_step: 6, num_generations_per_prompt: 3, max_num_steps: 2}"
        return [
            f"model.name={folder / name}",
            *data,
            steps,
            f"rewards={EXAMPLES}:sizes_seen",
            "optimizer.lr=3e-4",
            *more,
        ]

    return overrides


@pytest.fixture(scope="module")
def one_rank(job, tmp_path_factory):
    jobs = {name: lambda name=name: with_options(job(name), images=True) for name in CONFIGS}
    trained = [TRAINED, "checkpoint.save_period=1", "loss.reference_policy_kl_penalty=0.1", "loss.entropy_bonus=0.01"]
    jobs |= {
        "trained": lambda: with_options(job("qwen3-vl", *trained), images=True),
        "lora": lambda: job("qwen2.5-vl", "model.lora={r: 4, merge: true}", "loss.reference_policy_kl_penalty=0.1"),
        "agent": lambda: job(
            "qwen2.5-vl", f"environment.agent={EXAMPLES}:looks_again", "environment.agent_processes=1", *TURNS
        ),
        "carry_over": lambda: job("qwen2.5-vl", TRAINED, "grpo={carry_over_steps: 1, max_num_steps: 3}"),
        "drawn": lambda: job("qwen2.5-vl", f"data.train={ROOT}/configs/tasks/shapes.py:count_shapes", *DRAWN),
        "text_only": lambda: job("qwen3-vl", "model.vision=false", "data.train.limit=2", TURNS[-1]),
    }
    with trainings(torchrun(1), tmp_path_factory.mktemp("one"), jobs) as launch:
        yield launch


@pytest.fixture(scope="module")
def two_ranks(job, one_rank, tmp_path_factory):
    # With so few samples, a rank has a pack without an image, or with nothing at all.
    uneven = [TRAINED, "grpo={num_prompts_per_step: 2, num_generations_per_prompt: 2}", "packing.tokens=40"]
    jobs = {name: lambda name=name: job(name, *uneven) for name in ON_TWO_RANKS}
    jobs |= {
        f"{name}@cp2": lambda name=name: job(name, TRAINED, "model.context_parallel_size=2") for name in SHARING_PACKS
    }
    camera = [f"environment={{name: '{EXAMPLES}:Camera', start: reset}}", "environment.max_observation_tokens=64"]
    jobs |= {
        "environment": lambda: job("qwen3-vl", *camera, *TURNS, "vllm.tensor_parallel_size=2"),
        "pipeline": lambda: job("qwen2.5-vl", "vllm.pipeline_parallel_size=2"),
        "resumed": lambda: [
            *job("qwen3-vl", TRAINED, "loss.reference_policy_kl_penalty=0.1", "loss.entropy_bonus=0.01"),
            resume_from(one_rank["trained"], 1),
        ],
    }
    with trainings(torchrun(2), tmp_path_factory.mktemp("two"), jobs) as launch:
        yield launch


def follows_the_oracle(run, **options):
    errors = [line["train/token_mult_prob_error"] for line in read_jsonl(run / "metrics.jsonl")]
    assert len(errors) >= 2 and max(errors) < 1.00005
    updates = list(oracle.replay(run, **options))
    assert len(updates) >= 2
    for expected, seen in updates:
        assert oracle.relative_error(seen["gradient"], expected.gradient) < 2e-4
    return updates


def samples_of(run, step):
    return read_jsonl(run / f"samples/step_{step}.jsonl")


def tower_of(tensors):
    return {name: tensor for name, tensor in tensors.items() if name.startswith("image_encoder.")}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_pack_with_images_of_several_sizes_and_text_alone_has_the_oracles_gradient(name, one_rank):
    run = one_rank[name]
    updates = follows_the_oracle(run)
    assert not tower_of(updates[0][1]["gradient"])
    passes = json.loads((run / "passes.json").read_text())
    assert not {FIRST_ID} & {
        token for step in (1, 2) for one in samples_of(run, step) for token in one["completion_ids"]
    }
    assert passes["vLLM keeps features on the host"] is False
    assert passes["train"] == 2, "one pack a step"
    assert passes["decoded images"] == 2 * 6, "each of a step's six images once, for both sides and all its samples"


@pytest.mark.parametrize("name", [*CONFIGS, "trained"])
def test_swapped_images_or_a_changed_tower_stop_the_run(name, one_rank):
    outcomes = json.loads((one_rank[name] / "faults.json").read_text())
    assert outcomes["none"] is None
    assert "Trainer and engine disagree" in str(outcomes["trainer"]) and "disagree" in str(outcomes["engine"])
    assert "the engine's image_encoder." in outcomes["tower"]


@pytest.mark.parametrize("name", ON_TWO_RANKS + [f"{name}@cp2" for name in SHARING_PACKS])
def test_a_tower_is_trained_on_two_ranks_of_which_one_may_have_no_image(name, two_ranks):
    for expected, seen in follows_the_oracle(two_ranks[name]):
        assert oracle.relative_error(tower_of(seen["gradient"]), tower_of(expected.gradient)) < 2e-4


@pytest.mark.parametrize("name", ["trained", "lora", "agent"])
def test_further_jobs_follow_the_oracle(name, one_rank):
    follows_the_oracle(one_rank[name], lora={"target_modules": ".*_proj"})


def test_an_agent_gets_its_rows_images_and_adds_its_own(one_rank):
    samples = read_jsonl(one_rank["agent"] / "samples/step_1.jsonl")
    episodes = [sample for sample in samples if not sample.get("part")]  # a reply may by chance start a second part
    assert [len(sample["images"]) for sample in episodes[::3]] == [2, 1, 3, 2, 2, 3]


def test_a_model_without_a_class_for_its_language_model_trains_on_text(one_rank):
    follows_the_oracle(one_rank["text_only"])
    tokenizer = AutoProcessor.from_pretrained(one_rank["text_only"] / "final").tokenizer
    shown = tokenizer.decode(samples_of(one_rank["text_only"], 1)[0]["prompt_ids"])
    assert shown == "<bos>user: What?<end>assistant: ", "its template loses text that is not in a block"


def test_carried_samples_go_on_with_the_features_of_the_new_tower(one_rank):
    lines = read_jsonl(one_rank["carry_over"] / "metrics.jsonl")
    assert max(line["train/max_staleness"] for line in lines) == 1
    assert max(line.get("train/token_mult_prob_error", 1) for line in lines) < 1.00005


@pytest.mark.parametrize("name", ["environment", "pipeline"])
def test_an_engine_of_two_ranks_follows_the_oracle(name, two_ranks):
    follows_the_oracle(two_ranks[name])


def test_a_reward_gets_the_images_of_prompt_and_observations_at_their_own_size(one_rank, two_ranks):
    sizes = [sample["extra"]["sizes"] for sample in read_jsonl(one_rank["smolvlm"] / "samples/step_1.jsonl")]
    assert sizes[::3] == [[[24, 24]], [], [[40, 16], [16, 32]], [[16, 24]], [[24, 24]], [[90, 60], [90, 60]]]
    for sample in read_jsonl(two_ranks["environment"] / "samples/step_2.jsonl"):
        assert sample["extra"]["sizes"] == [list(Image.open(path).size) for path in sample["images"]]
        assert len(sample["images"]) >= 3


def test_pictures_that_are_drawn_for_more_samples_than_the_engine_holds_are_kept_for_two_steps(one_rank):
    run = one_rank["drawn"]
    assert len(samples_of(run, 3)) == 90
    assert max(line["train/token_mult_prob_error"] for line in read_jsonl(run / "metrics.jsonl")) < 1.00005
    assert sorted(path.name for path in (run / "images").glob("step_*")) == ["step_2", "step_3"]


def test_the_diagnosis_finds_nothing_wrong_with_a_trained_tower(job, one_rank, tmp_path):
    jobs = {"run": job("qwen3-vl", TRAINED, resume_from(one_rank["trained"], 1), "generation.max_new_tokens=40")}
    with diagnoses([sys.executable], tmp_path, jobs) as launch:
        report = report_of(launch["run"])
    assert report["findings"] == [] and len(report["rows"]) >= 8


def test_a_checkpoint_with_a_trained_tower_names_the_setting_that_it_needs(one_rank):
    checkpoint = train_grpo.Checkpoint(one_rank["trained"])
    shapes = {name: shape for name, shape in checkpoint.facts["shapes"].items() if "image_encoder" not in name}
    with pytest.raises(train_grpo.ConfigError, match="model.vision.train: .* needs it to be true"):
        checkpoint.check_model("model", checkpoint.facts["model"], shapes)


def test_tensorboard_shows_the_images(one_rank):
    events = EventAccumulator(str(one_rank["smolvlm"] / "tensorboard")).Reload()
    assert [(image.width, image.height) for image in events.Images("samples/1/image_1")][:2] == [(24, 24)] * 2


def test_a_trained_tower_resumes_on_two_ranks(one_rank, two_ranks):
    whole, (resumed,) = torch.load(one_rank["trained"] / "updates.pt"), torch.load(two_ranks["resumed"] / "updates.pt")
    torch.testing.assert_close(resumed["weights"], whole[1]["weights"], rtol=0, atol=0)
    assert oracle.relative_error(resumed["gradient"], whole[1]["gradient"]) < 2e-4


@pytest.mark.parametrize(
    ("name", "model", "folder"),
    [("smolvlm", "smolvlm", ""), ("trained", "qwen3-vl", ""), ("lora", "qwen2.5-vl", "merged")],
)
def test_the_export_has_the_originals_names_and_its_processor(name, model, folder, job, one_rank):
    final = one_rank[name] / "final" / folder
    original = load_file(job(model)[0].partition("=")[2] + "/model.safetensors")
    exported = {key: value for file in final.glob("*.safetensors") for key, value in load_file(file).items()}
    assert exported.keys() == original.keys()
    tower = [key for key in original if "vis" in key and original[key].ndim > 1]
    assert {torch.equal(exported[key], original[key]) for key in tower} == {name != "trained"}
    _, report = AutoModelForImageTextToText.from_pretrained(final, output_loading_info=True)
    assert not any(report.values())
    for place in (final, one_rank[name] / "final"):
        assert "block.type" in AutoProcessor.from_pretrained(place).chat_template


def test_the_export_tool_writes_a_trained_tower(one_rank, tmp_path):
    run = one_rank["trained"]
    result = execute(sys.executable, ROOT / "launch/export.py", run / "checkpoints/step_2", tmp_path / "model")
    assert result.returncode == 0, result.stdout
    exported, final = (
        {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}
        for folder in (tmp_path / "model", run / "final")
    )
    torch.testing.assert_close(exported, final, rtol=0, atol=0)
