"""A teacher and a reward model on the card, in bfloat16."""

import pytest
from classifiers import make_classifier, plain_score
from gpu_checks import GENTLE, SHAPE, check_against_the_oracle
from launching import drive, torchrun
from tiny import make_tokenizer, read_jsonl

ALONE = ["rewards=[]", "grpo.num_generations_per_prompt=1", "grpo.num_prompts_per_step=12"]
CASES = {
    "compiled_beside_rewards": (1, ["distillation.weight=0.3", "vllm.sleep=true"]),
    "offloaded_on_two_ranks": (2, [*ALONE, "distillation.offload=true", "model.compile=false"]),
}


@pytest.mark.parametrize("case", CASES)
def test_distillation_follows_the_float32_oracle(case, model, tmp_path):
    ranks, overrides = CASES[case]
    teacher = model("llama", **SHAPE, vocab_size=384, hidden_size=256, num_hidden_layers=3)
    job = [f"model.name={model('qwen3', **SHAPE)}", f"distillation.teacher={teacher}", "packing.tokens=256", *GENTLE]
    check_against_the_oracle(drive(torchrun(ranks), tmp_path, {case: job + overrides}, env={})[case])


def test_a_reward_model_scores_as_it_does_in_float32(model, tmp_path):
    classifier = make_classifier(tmp_path / "classifier", **SHAPE)
    job = [f"model.name={model('qwen3', **SHAPE)}", f"rewards=[{{model: {classifier}}}]", "model.compile=false"]
    run = drive(torchrun(1), tmp_path, {"run": [*job, *GENTLE, "vllm.sleep=true"]}, env={})["run"]
    ours, expected = [], []
    for sample in read_jsonl(run / "samples/step_3.jsonl"):
        chat = [{"role": "user", "content": sample["prompt"]}, {"role": "assistant", "content": sample["completion"]}]
        expected += plain_score(classifier, make_tokenizer().apply_chat_template(chat, return_dict=False))
        ours.append(sample["reward"])
    print(ours, expected)
    assert ours == pytest.approx(expected, abs=0.05 * max(map(abs, expected)))
    assert max(expected) - min(expected) > 0.2 * max(map(abs, expected)), "or the scores could be mixed up"
