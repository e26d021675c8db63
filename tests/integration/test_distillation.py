"""A teacher and a reward model beside the real engine and ZeRO-3, against plain transformers in float32."""

import oracle
import pytest
import torch
from classifiers import make_classifier, plain_score
from launching import SUPPORT, resume_from, torchrun, trainings
from tiny import make_tokenizer, read_jsonl

ALONE = ["rewards=[]", "grpo.num_generations_per_prompt=1", "grpo.num_prompts_per_step=10"]
CHAT = [f"environment={SUPPORT}/example_environments.py:Chat", "rewards=environment", "environment.max_turn_tokens=12"]


@pytest.fixture(scope="module")
def jobs(model, tmp_path_factory):
    student = f"model.name={model()}"
    # Gemma 2 cannot be packed, and this one lacks most ids in the padding of the student's embedding.
    narrow = f"distillation.teacher={model('gemma2', vocab_size=264)}"
    large = f"distillation.teacher={model('qwen3-moe', vocab_size=384, hidden_size=192, num_hidden_layers=3)}"
    beside = [large, "distillation.weight=0.3", "grpo.train_global_batch_size=6", "grpo.num_epochs=2"]
    beside += ["generation.top_p=0.9", "optimizer.lr=3e-4", "loss.reference_policy_kl_penalty=0.1"]
    return {
        "alone": [student, narrow, *ALONE, "checkpoint.keep_every=1"],
        "beside_rewards": [student, *beside],
        "dialogues": [student, large, *CHAT, "generation.max_new_tokens=150", "model.lora=true"],
        "itself": [student, f"distillation={model()}", *ALONE, "grpo.max_num_steps=1"],
        "reward_model": [student, f"rewards=[{{model: {make_classifier(tmp_path_factory.mktemp('rm'))}}}]"],
    }


def validated(folder):
    held_out = f"data.validation={{path: {folder}/questions.jsonl, samples: 2}}"
    return [held_out, "logger.sample_fields=prompt_ids", "vllm.sleep=true"]


@pytest.fixture(scope="module")
def one_rank(jobs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    resumed = {"resumed": lambda: [*jobs["alone"], resume_from(launch["alone"], 1)]}
    with trainings(torchrun(1), folder, jobs | resumed) as launch:
        yield launch


@pytest.fixture(scope="module")
def two_ranks(jobs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    chosen = {
        "alone": [*jobs["alone"], "distillation.offload=true", *validated(folder)],
        "dialogues": [*jobs["dialogues"], "vllm.tensor_parallel_size=2"],
        "cp2": [*jobs["beside_rewards"], "model.context_parallel_size=2"],
        "reward_model": jobs["reward_model"],
    }
    with trainings(torchrun(2), folder, chosen) as launch:
        yield launch


JOBS = [("one_rank", "alone"), ("one_rank", "beside_rewards"), ("two_ranks", "alone"), ("two_ranks", "dialogues")]
JOBS += [("two_ranks", "cp2")]


@pytest.mark.parametrize("folder", JOBS, indirect=True, ids="-".join)
def test_the_gradient_and_the_kl_are_the_oracles(folder):
    replayed = list(oracle.replay(folder))
    assert len(replayed) >= 3
    for expected, seen in replayed:
        assert oracle.relative_error(seen["gradient"], expected.gradient) < 2e-4
    for line in read_jsonl(folder / "metrics.jsonl")[-3:]:
        batches = [expected.batch for expected, _ in replayed if expected.step == line["step"]]
        gaps = torch.cat([sample["teacher_gap"] for batch in batches for sample in batch])
        assert line["train/teacher_kl"] == pytest.approx(-gaps.mean().item(), rel=1e-4)
        assert line["train/token_mult_prob_error"] < 1.001


def test_an_id_that_the_teacher_lacks_was_among_those_trained_on(one_rank):
    assert max(max(sample["completion_ids"]) for sample in read_jsonl(one_rank["alone"] / "samples/step_1.jsonl")) > 264


def test_a_model_has_nothing_to_learn_from_itself(one_rank):
    (itself,), other = (read_jsonl(one_rank[name] / "metrics.jsonl") for name in ("itself", "alone"))
    assert abs(itself["train/teacher_kl"]) < 1e-5 and itself["train/grad_norm"] < 1e-4 * other[0]["train/grad_norm"]


def test_validation_reports_the_kl_on_its_own_samples(two_ranks, model):
    folder = two_ranks["alone"]
    samples, first = read_jsonl(folder / "samples/val_default_step_0.jsonl"), read_jsonl(folder / "metrics.jsonl")[0]
    with torch.no_grad():
        student = oracle.distributions(oracle.load_model(model()), samples, 0.6)[1]
    teacher = torch.cat(oracle.teachers_logprobs(oracle.load_model(model("gemma2", vocab_size=264)), samples, 0.6))
    expected = (student - teacher).clamp(-20, 20).mean().item()
    assert first["val/default/teacher_kl"] == first["val/teacher_kl"] == pytest.approx(expected, rel=1e-4)
    assert f"validation default  teacher_kl {first['val/teacher_kl']:.4f}" in (folder / "logs/console.log").read_text()


def test_the_console_shows_a_reward_only_if_there_is_one(one_rank):
    alone, beside = ((one_rank[name] / "logs/console.log").read_text() for name in ("alone", "beside_rewards"))
    assert "step 1/3  length" in alone and " tied " not in alone
    assert "step 1/3  reward" in beside and " tied " in beside


def test_distillation_resumes_bit_for_bit(one_rank):
    whole, resumed = (torch.load(one_rank[name] / "updates.pt") for name in ("alone", "resumed"))
    torch.testing.assert_close(resumed, whole[1:], rtol=0, atol=0)


def test_a_reward_model_scores_each_sample_as_it_would_alone(two_ranks, jobs):
    classifier = jobs["reward_model"][1].partition(": ")[2].rstrip("}]")
    samples = read_jsonl(two_ranks["reward_model"] / "samples/step_3.jsonl")
    for sample in samples:
        chat = [{"role": "user", "content": sample["prompt"]}, {"role": "assistant", "content": sample["completion"]}]
        ids = make_tokenizer().apply_chat_template(chat, return_dict=False)
        assert sample["rewards"] == {"reward_model": pytest.approx(plain_score(classifier, ids)[0], abs=1e-4)}
    assert len({sample["reward"] for sample in samples}) > 8
