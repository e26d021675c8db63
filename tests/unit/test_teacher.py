"""The teacher and reward models without an engine: what is refused, what the memory plan counts, and the scores."""

import json
import re

import pytest
import torch
from classifiers import make_classifier, plain_score
from hypothesis import given
from hypothesis import strategies as st
from samples import make_group
from shapes import make_shape
from tiny import make_model, make_questions, make_tokenizer

import train_grpo
from train_grpo import GIB, ConfigError, load_config

GIVEN = ["model.name=m", "data.train=d"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rewards=[]"], "unless there is a distillation.teacher"),
        (["data.train={a: {path: d, rewards: []}}"], "data.train.a.rewards"),
        (["grpo.num_generations_per_prompt=1"], "no baseline"),
        (["distillation=t", "distillation.weight=0", "rewards=[]"], "nothing to learn"),
        (["distillation=t", "rewards=[]", "grpo.use_dynamic_sampling=true"], "would drop every group"),
        (["distillation=t", "rewards=[]", "data.validation=v", "checkpoint.keep_top_k=1"], "Rank by val/teacher_kl"),
        (["data.validation=v", "checkpoint={keep_top_k: 1, metric_name: val/teacher_kl}"], "higher_is_better=false"),
        (["rewards=[{name: math, model: m}]"], "without a name"),
        (["rewards=reward_model"], "model: HUB_ID"),
    ],
)
def test_settings_without_a_signal_are_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        load_config(None, [*GIVEN, *overrides])


def test_a_saved_config_keeps_the_teacher_a_source_without_rewards_and_a_reward_model(tmp_path):
    sources = "data.train={a: {path: d, rewards: []}, b: d}"
    config = load_config(None, [*GIVEN, "distillation=t", "distillation.weight=2", sources, "rewards=[{model: r}]"])
    (tmp_path / "saved.yaml").write_text(train_grpo.dump_config(config))
    saved = load_config(tmp_path / "saved.yaml")
    assert (saved.distillation.teacher, saved.distillation.weight) == ("t", 2)
    assert [[reward.model for reward in saved._for_source(f"train {name}").rewards] for name in "ab"] == [[], ["r"]]


def dry_run(capsys, folder, *overrides, ranks=1):
    config = load_config(None, [f"data.train={make_questions(folder / 'rows.jsonl')}", *overrides])
    train_grpo.dry_run(config, ranks, 80)
    return capsys.readouterr().out


def edit_tokenizer(folder, change):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    change(tokenizer)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def swap_two_ids(tokenizer):
    words = tokenizer["model"]["vocab"]
    words["a"], words["b"] = words["b"], words["a"]


def rename_a_token(tokenizer):
    tokenizer["model"]["vocab"]["other"] = tokenizer["model"]["vocab"].pop("z")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (swap_two_ids, "gives 'a' the id 69. The teacher's gives it the id 70"),
        (rename_a_token, "gives 'z' the id 94. The teacher's gives it none"),
        (lambda tokenizer: tokenizer.update(normalizer={"type": "Lowercase"}), "splits a text into other ones"),
    ],
)
def test_a_teacher_with_other_ids_is_refused_at_the_start(change, message, model, tmp_path, capsys):
    edit_tokenizer(teacher := make_model(tmp_path / "teacher"), change)
    with pytest.raises(ConfigError, match=f"^distillation.teacher: .*{message}"):
        dry_run(capsys, tmp_path, f"model.name={model()}", f"distillation={teacher}", "generation.max_new_tokens=8")


def test_a_teacher_that_is_missing_or_has_too_short_a_context_is_refused_by_its_key(model, tmp_path, capsys):
    short = model("qwen2", max_position_embeddings=64)
    for teacher, message in [("./nowhere", "'./nowhere' is no model folder"), (short, "its context is 64 tokens")]:
        with pytest.raises(ConfigError, match=f"^distillation.teacher: {message}"):
            dry_run(
                capsys, tmp_path, f"model.name={model()}", f"distillation={teacher}", "generation.max_new_tokens=99"
            )


@pytest.mark.parametrize(
    ("teacher", "billions", "ranks", "is_offloaded"),
    [("Qwen2.5-7B-Instruct", 7.62, 1, False), ("Qwen2.5-72B-Instruct", 72.71, 8, False)]
    + [("Qwen2.5-32B-Instruct", 32.76, 1, True)],
)
def test_the_plan_counts_the_teachers_shards_and_offloads_them_if_it_must(
    teacher, billions, ranks, is_offloaded, tmp_path, capsys
):
    student = make_shape(tmp_path / "student", "DeepSeek-R1-Distill-Qwen-1.5B")
    settings = [f"model.name={student}", f"distillation={make_shape(tmp_path / 'teacher', teacher)}"]
    report = dry_run(capsys, tmp_path, *settings, ranks=ranks)
    shard = 2 * billions * 1e9 / ranks / GIB
    on_gpu = [float(size) for size in re.findall(r"\+ teacher ([\d.]+)", report)]
    assert on_gpu == pytest.approx([] if is_offloaded else [shard] * 4, abs=0.1)
    on_host = [float(size) for size in re.findall(r"\+ offloaded ([\d.]+)", report)]
    assert on_host == pytest.approx([shard] * is_offloaded, abs=0.1)
    assert f"distillation.offload={is_offloaded}" in report and "\n  distil " in report
    assert float(re.search(r"peak +([\d.]+)", report)[1]) <= 79 * train_grpo.USABLE_SHARE


def test_the_plan_counts_a_reward_model_once_in_every_phase(tmp_path, capsys):
    policy, classifier = (make_shape(tmp_path / name, "DeepSeek-R1-Distill-Qwen-1.5B") for name in "pc")
    config = json.loads((classifier / "config.json").read_text())
    config |= {"architectures": ["Qwen2ForSequenceClassification"], "id2label": {"0": "score"}}
    (classifier / "config.json").write_text(json.dumps(config))
    rewards = f"rewards=[{{model: {classifier}}}, {{model: {classifier}, label: again}}]"
    sizes = re.findall(r"reward model ([\d.]+)", dry_run(capsys, tmp_path, f"model.name={policy}", rewards))
    assert len(sizes) == 3 and all(2 * 1.54e9 / GIB < float(size) < 4.5 for size in sizes)


def scores_of(folder, completions, **kwargs):
    reward = train_grpo.Reward(train_grpo.RewardConfig(model=str(folder), kwargs=kwargs))
    reward._model.load(torch.device("cpu"))
    group = make_group(0, 3, [2] * len(completions))
    group[0].prompt.content = "Why?"
    for sample, completion in zip(group, completions, strict=True):
        sample.completion = completion
    return reward.call(group, None), group[0].outcome.logged_metrics


def chat_ids(completion):
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": completion}]
    return make_tokenizer().apply_chat_template(chat, return_dict=False)


@pytest.fixture(scope="module", params=[None, 1, 2], ids=["no pad token", "pad token", "the last token is the pad"])
def classifier(request, tmp_path_factory):
    return make_classifier(tmp_path_factory.mktemp("classifier"), pad_token_id=request.param)


@given(completions=st.lists(st.text("ab é", max_size=30), min_size=1, max_size=4))
def test_a_score_does_not_depend_on_the_rest_of_its_batch(classifier, completions):
    expected = [plain_score(classifier, chat_ids(completion))[0] for completion in completions]
    assert scores_of(classifier, completions)[0] == pytest.approx(expected, abs=1e-4)


def test_a_text_that_is_too_long_keeps_its_end_and_is_counted(tmp_path):
    scores, logged = scores_of(folder := make_classifier(tmp_path), ["x" * 50 + "end", "y"], max_tokens=40)
    assert scores[0] == pytest.approx(plain_score(folder, chat_ids("x" * 50 + "end")[-40:])[0], abs=1e-4)
    assert logged == [("reward_model_cut_rate", 1), ("reward_model_cut_rate", 0)]


def test_an_encoder_gets_a_pair_of_texts_and_gives_the_probability_of_the_named_class(tmp_path):
    labels = {"num_labels": 2, "id2label": {0: "bad", 1: "good"}, "pad_token_id": 1}
    folder = make_classifier(tmp_path, "bert", template=None, **labels)
    logits = [plain_score(folder, make_tokenizer()("Why?", text)["input_ids"]) for text in ("So.", "Because.")]
    expected = torch.tensor(logits).softmax(1)[:, 1].tolist()
    assert scores_of(folder, ["So.", "Because."], output="good")[0] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ConfigError, match=r"kwargs.output must name one of its classes, \['bad', 'good'\]"):
        scores_of(folder, ["So."])


def test_a_language_model_or_an_unknown_option_is_refused_as_a_reward_model(model, tmp_path):
    with pytest.raises(ConfigError, match="no sequence classifier, but a LlamaForCausalLM"):
        scores_of(model(), ["?"])
    with pytest.raises(ConfigError, match="max_length"):
        scores_of(make_classifier(tmp_path), ["?"], max_length=5)
