"""A live program against the released carry-over, LoRA, environments and tools. See released_usage.py."""

from dataclasses import replace

import peft
import torch
from released_dialogues import AFTER_NO, ENVIRONMENT
from released_examples import (
    close_tensors,
    configured,
    ids,
    is_drawn_from,
    live_config,
    plain_logprobs,
    plain_model,
    said,
    sample_of,
)
from released_usage import close, has, raises
from safetensors.torch import load_file
from tool_model import TEMPLATE

import train_grpo as tg


def tokens_by_place(samples):
    return {(sample.group, sample.index): sample.token_ids.tolist() for sample in samples}


def check_carry_over(folder, model):
    overrides = ["grpo.carry_over_steps=2", "grpo.carry_over_kv_cache=true", "grpo.max_num_steps=4"]
    config = live_config(folder, model, *overrides)
    trainer = tg.Trainer(config, tg.Run(config))
    carry, engine = trainer.carry, trainer.engine
    has(carry, config=config, prompts=trainer.prompts, engine=engine, settled={}, working={})
    assert [carry.window(10, done) for done in (1, 3)] == [range(10, 14), range(10, 12)]
    trainer.sync()
    metrics = trainer.step(1)
    begun = [sample for draw in range(2, 6) for sample in carry.settled[draw]]
    assert list(carry.settled) == [2, 3, 4, 5] and not carry.working and is_drawn_from(plain_model(model), begun)
    assert metrics["train/drawn_tokens"] == metrics["train/completion_tokens"] + sum(s.length for s in begun)
    assert tokens_by_place(carry.everyone()) == (tokens := tokens_by_place(begun))
    trainer.steps_done = 1
    trainer.save()
    checkpoint = tg.Checkpoint(trainer.run.folder)
    assert {place: fields["token_ids"].tolist() for place, fields in checkpoint.carried().items()} == tokens

    mine = tg.CarryOver(config, trainer.prompts, engine)
    mine.restore(checkpoint)
    restored, fresh = mine.groups([3, 7])
    assert [sample.completion_ids for sample in restored] == [sample.completion_ids for sample in begun[4:8]]
    assert [(sample.prompt.content, sample.group, sample.length) for sample in fresh] == [("Q1", 7, 0)] * 4
    assert mine.working == {3: restored, 7: fresh} and mine.newest(1) == []
    assert tokens_by_place(mine.newest(0, besides=restored[:1])) == tokens_by_place(restored[1:])
    mine.settle(range(5, 8))
    assert sorted(mine.settled) == [5, 7] and mine.working == {}

    for sample in trainer.fill_batch(2)[0]:
        earlier = tokens[sample.group, sample.index]
        assert sample.token_ids[: len(earlier)].tolist() == earlier and sample.versions[len(earlier) - 1] == 0
    due, ahead = mine.groups([8]), mine.groups([9])
    assert [sample.group for sample in trainer.complete(due, trainer.sampling, 0, 1, ahead)] == [8] * 4
    assert all(sample.owed_to(1).any() and sample.reward is None for sample in ahead[0])


def check_lora(folder, model):
    lora = "model.lora={r: 2, lora_alpha: 6, target_modules: [q_proj, v_proj]}"
    overrides = ["loss.reference_policy_kl_penalty=0.1", "optimizer.lr=0.03", "vllm.sleep=true"]
    config = live_config(folder, model, lora, *overrides)
    trainer, base = tg.Trainer(config, tg.Run(config)), plain_model(model)
    layers = [f"model.layers.{number}.self_attn.{name}_proj" for number in (0, 1) for name in "qv"]
    assert trainer.lora_scales == dict.fromkeys(layers, 3) and len(trainer.shapes) == 8
    trainer.train()
    policy, tuned = trainer.policy, peft.PeftModel.from_pretrained(plain_model(model), folder / "run/final")
    samples = trainer.roll_out({0: trainer.prompts[0]}, 4, trainer.sampling, 1, 2)
    assert is_drawn_from(tuned, samples) and not is_drawn_from(base, samples)
    (pack,), off = policy.make_packs(samples), tg.AdapterOff(policy)
    has(off, policy=policy, layers=[policy.lm.get_submodule(name) for name in layers])
    for reference in (off, trainer.reference):
        close(reference.logprobs(pack).logprobs, plain_logprobs(base, pack.samples), 1e-4)
    close(policy.logprobs(pack).logprobs, pack.sampled, 1e-3)
    saved = load_file(folder / "run/final/adapter_model.safetensors")
    assert close_tensors({name: tensor.clone() for name, tensor in policy.adapter_weights()}, saved)
    down = f"{layers[0]}.lora_A.default.weight"
    policy.fill(down, filled := torch.zeros(2, 128), {})
    close(filled, trainer.files.adapter.initial(down, (2, 128), 0))
    other = tg.Run(live_config(folder, model, lora, f"output_dir={folder}/other"))
    other.export_adapter(policy, trainer.files.adapter.settings, torch.float32)
    assert close_tensors(load_file(folder / "other/final/adapter_model.safetensors"), saved)
    assert is_drawn_from(plain_model(folder / "other/final/merged"), samples)
    checkpoint = tg.Checkpoint(folder / "run")
    checkpoint.check_lora(trainer.lora_scales, trainer.shapes)
    with raises(tg.ConfigError, "model.lora"):
        checkpoint.check_lora(dict.fromkeys(layers, 4), trainer.shapes)


def check_an_environment(folder, model):
    (folder / "guess.py").write_text(ENVIRONMENT)
    environment = f"environment={{name: '{folder}/guess.py:Guess', max_turns: 2, max_turn_tokens: 3}}"
    overrides = [environment, "environment.unfinished_reward=0.25", "rewards=environment"]
    config = live_config(folder, model, *overrides, "generation.max_new_tokens=60")
    trainer = tg.Trainer(config, tg.Run(config))
    engine, sampling = trainer.engine, trainer.sampling
    assert engine.dialogues is trainer.dialogues and trainer.dialogues.environment.__name__ == "Guess"
    trainer.sync()
    samples = trainer.roll_out({0: trainer.prompts[0]}, 4, sampling, 0, 0)
    for sample in samples:
        has(sample, finish_reason="turns", reward=0.25, episode=None, awaits_reply=False)
        assert sample.dialogue.messages[1:] == (said("user", "No"), said("assistant", sample.completion))
        assert sample.token_ids[~sample.chosen][-len(AFTER_NO) :].tolist() == AFTER_NO and 2 <= sample.length <= 6
    assert is_drawn_from(plain_model(model), samples)

    prompt = replace(trainer.prompts[0], columns={"answer": "4"})
    right, wrong = (sample_of(ids(text), prompt=prompt, completion=text, awaits_reply=True) for text in "43")
    for sample in (right, wrong):
        trainer.dialogues.ask(sample, 60)
        sample.episode.reply.result()
    rollout = tg.Rollout(engine, [[right], [wrong]], sampling, 0, None)
    assert list(map(id, rollout.awaiting)) == [id(right), id(wrong)]
    (finished,) = rollout.take_replies(True)
    assert finished is right and right.dialogue.reward == 1 and rollout.waiting[0] is wrong and not rollout.awaiting
    assert wrong.completion_ids[-len(AFTER_NO) :] == AFTER_NO
    assert next(engine.rounds(awaiting=[wrong])) is False and list(engine.rounds()) == []
    assert list(engine.rounds({}, (), lambda: False)) == []


def check_tool_calls(model):
    config = configured("environment.tools=example_environments:add", model=model)
    config.data.chat_template_kwargs = {"chat_template": TEMPLATE}
    dialogues = tg.Dialogues(config, tg.ModelFiles(config.model))
    calls = tg.ToolCalls("auto", dialogues.template)
    has(calls, name="hermes", opening=["<tool_call>"], begins_in_thought=False, takes_several=True)
    assert (
        calls.request.tools[0].function.name == "add" and not calls.lock.locked() and dialogues.calls.name == "hermes"
    )
    text = 'So<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'
    expected = [tg.tool_call(0, "add", {"a": 1, "b": 2})]
    assert calls.read(text) == ("So", expected) and calls.parser.extract_tool_calls(text, calls.request).tools_called
    with raises(ValueError, "call"):
        calls.read("<tool_call>{")
    sample = sample_of(ids(text), completion=text, finish_reason="stop")
    assert tg.Episode(dialogues, sample.prompt).read(sample) == expected
    assert tg.Episode(dialogues, sample.prompt).answer(sample, 200).dialogue.messages[-1]["content"] == "3"
