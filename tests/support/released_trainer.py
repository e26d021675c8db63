"""A live program against the released trainer. See released_usage.py."""

import dataclasses
import math
import statistics
from contextlib import redirect_stdout
from io import StringIO
from unittest.mock import patch

import torch
from released_examples import close_tensors, is_drawn_from, live_config, plain_logprobs, plain_model, plain_update
from released_usage import close, has, raises
from safetensors.torch import load_file
from tiny import read_jsonl

import train_grpo as tg

PROMPT_TOKENS = len("user: Q0assistant: ") + 2


def validated_config(folder, model, *overrides):
    source = f"{{path: {folder}/rows.jsonl, limit: 2, samples: 2, temperature: 0.5, max_new_tokens: 20}}"
    return live_config(folder, model, f"data.validation.held={source}", *overrides)


def reward_of(token_ids):
    return sum(token_ids) % 7 / 7


def places(samples):
    return [(sample.prompt.content, sample.group, sample.index) for sample in samples]


def assert_inputs(inputs, config):
    has(inputs, config=config, layout=tg.Layout(1), sampling=tg.Sampling(1.0, 12), max_length=PROMPT_TOKENS + 20)
    assert [prompt.content for prompt in inputs.prompts] == [f"Q{number}" for number in range(6)]
    prompts, sampling = inputs.validation_sets["held"]
    assert len(prompts) == 2 and sampling == tg.Sampling(0.5, 20) and inputs.dialogues is None
    assert inputs.scorer.rewards[0].title == "spread" and inputs.files.name == config.model.name
    loaded = inputs.load_source("mine", config.data.validation["held"], sampling)
    assert [prompt.content for prompt in loaded] == ["Q0", "Q1"] and isinstance(inputs, tg.Inputs)


def check_inputs_and_a_dry_run(folder, model):
    config, lines = validated_config(folder, model), []
    assert_inputs(inputs := tg.Inputs(config, tg.Layout(1), lines.append, lambda make: make()), config)
    inputs.say("Hi")
    assert "mine: 2 prompts" in lines[-2] and lines[-1] == "Hi"
    assert tg.Inputs(config, tg.Layout(1), lines.append, lambda make: make(), False).prompts == []
    with redirect_stdout(StringIO()) as printed:
        tg.dry_run(config, 4, 40)
    assert "4 rank(s)" in printed.getvalue() and "40 GiB" in printed.getvalue() and not (folder / "run").exists()


def check_a_loop_of_ones_own(folder, model):
    config = validated_config(folder, model, "grpo.max_num_steps=5", "grpo.val_period=2", "vllm.sleep=true")
    plain = plain_model(model)
    trainer = tg.Trainer(config, run := tg.Run(config), ranks := tg.Ranks())
    assert_inputs(trainer, config)
    has(trainer, run=run, ranks=ranks, dtype=torch.float32, reference=None, carry=None, lora_scales={}, save_seconds=0)
    has(trainer, first_step=1, first_draw=0, extra_draws=0, steps_done=0, steps_saved=0)
    has(trainer, identity=tg.identify_model(trainer.files), shapes=tg.saved_shapes(plain))
    budget = tg.MemoryBudget(config, tg.ModelShape.of(plain, torch.float32), trainer.layout)
    assert trainer.plan_memory(budget) == trainer.policy.plan == budget.plan(None, PROMPT_TOKENS + 20)
    assert trainer.check_start() is None and trainer.draws(3) == range(4, 6)
    assert [step for step in range(1, 6) if trainer.is_validated(step)] == [2, 4, 5] and trainer.lacks_validation()
    trainer.sync()
    assert trainer.engine.version == 0

    samples, metrics = trainer.fill_batch(2)
    assert places(samples) == [(f"Q{n}", n, index) for n in (2, 3) for index in range(4)] and metrics == {}
    assert is_drawn_from(plain, samples) and all(s.reward == reward_of(s.completion_ids) for s in samples)
    rolled = trainer.roll_out({n: trainer.prompts[n] for n in (2, 3)}, 4, trainer.sampling, 0, 1)
    completed = trainer.complete([tg.start_group(trainer.prompts[n], n, 4) for n in (2, 3)], trainer.sampling, 0, 1)
    for others in (rolled, completed):
        assert [(s.completion_ids, s.reward) for s in others] == [(s.completion_ids, s.reward) for s in samples]
    with patch.object(trainer, "sampling", tg.Sampling(0.3, 2)):
        short = trainer.fill_batch(1)[0]
    assert max(sample.length for sample in short) == 2 and is_drawn_from(plain, short, 0.3)
    trainer.assign_advantages(samples)
    for group in (samples[:4], samples[4:]):
        rewards = torch.tensor([sample.reward for sample in group])
        close([sample.advantage for sample in group], (rewards - rewards.mean()) / rewards.std(), 1e-4)

    tokens = sum(sample.length for sample in samples)
    assert trainer.probe(samples, {0}) == {}
    close(
        [trainer.probe(samples, set())[name] for name in ("token_mult_prob_error", "judged_tokens")], [1, tokens], 1e-4
    )
    metrics, (loss, norm) = trainer.update(samples, 0.02), plain_update(plain, samples, 0.02)
    close([metrics[name] for name in ("loss", "grad_norm", "lr", "updates")], [loss, norm, 0.02, 1], 1e-3)
    with raises(tg.GuardError, "sync"):
        trainer.update(samples, 0.01)

    trainer.evaluate()
    records = read_jsonl(run.folder / "samples/val_held_step_0.jsonl")
    reward = statistics.fmean(reward_of(record["completion_ids"]) for record in records)
    close([run.history[0]["val/reward"], trainer.validate(7)["val/held/spread/avg@2"]], [reward, reward])
    assert len(records) == 4 and (run.folder / "samples/val_held_step_7.jsonl").exists()
    assert trainer.engine.version == 1 and not trainer.lacks_validation()
    trainer.export()
    assert close_tensors(load_file(run.folder / "final/model.safetensors"), plain.state_dict())

    trainer.extra_draws += 1
    metrics, records = trainer.step(1), read_jsonl(run.folder / "samples/step_1.jsonl")
    assert [record["prompt"] for record in records] == ["Q1"] * 4 + ["Q2"] * 4
    close([metrics["train/reward"], metrics["train/epoch"]], [statistics.fmean(r["reward"] for r in records), 0.5])
    assert trainer.policy.version == trainer.engine.version == 2 and trainer.times["step"] == metrics["time/step"]
    trainer.steps_done = 1
    assert trainer.save() is None and trainer.steps_saved == 1 and trainer.save_seconds > 0
    assert {"step": 1, "updates": 2, "draws": 3}.items() <= tg.Checkpoint(run.folder).facts.items()

    trainer.assign_advantages(samples := trainer.fill_batch(2)[0])
    wrong = [dataclasses.replace(sample, logprobs=sample.logprobs - 1, reward=2.0, experts=None) for sample in samples]
    with raises(tg.Disagreement, "2.718"):
        trainer.update(wrong, 0.01)
    with trainer.timed("mine"):
        assert ranks.phase == "mine"
    assert trainer.times["mine"] > 0 and trainer.memory["mine"] == 0 and ranks.phase != "mine"
    assert 0.1 < trainer.memory_metrics()["memory/host_gib"] < 100
    trainer.stop_if_asked()
    with patch.object(config.checkpoint, "time_limit", 10**6), raises(tg.Stopped, "time_limit"):
        trainer.stop_if_asked(10**7)
    ranks.stop_reason = "SIGTERM"
    with raises(tg.Stopped, "SIGTERM"):
        trainer.stop_if_asked()


def check_the_parts_of_an_update(folder, model):
    config = live_config(folder, model, "loss.reference_policy_kl_penalty=0.1", "grpo.train_global_batch_size=4")
    trainer, plain = tg.Trainer(config, tg.Run(config)), plain_model(model)
    trainer.sync()
    samples = trainer.fill_batch(1)[0]
    trainer.assign_advantages(samples)
    tokens = [sum(sample.length for sample in part) for part in (samples[:4], samples[4:])]
    first, second = trainer.make_batches(samples)
    has(first, samples=samples[:4], tokens=tokens[0])
    has(tg.Batch(second.samples, second.packs, 3), samples=samples[4:], packs=second.packs, tokens=3)
    trainer.score_ahead([first, second], agreement := tg.Agreement())
    (pack,) = second.packs
    close([pack.previous.tolist(), pack.reference.tolist()], [plain_logprobs(plain, pack.samples).tolist()] * 2, 1e-4)
    assert first.packs[0].previous is None and agreement.version is None and isinstance(agreement, tg.TokenStatistics)
    metrics = trainer.check_agreement(agreement, second.samples)
    close([metrics["token_mult_prob_error"], metrics["judged_tokens"]], [1, tokens[1]], 1e-4)

    off = dataclasses.replace(samples[0], logprobs=samples[0].logprobs - 2)
    newer = dataclasses.replace(samples[1], versions=samples[1].versions + 1)
    agreement, skewed = tg.Agreement(0), tg.Pack.build([[off], [newer]], trainer.ranks.device)
    agreement.compare(skewed, trainer.policy.logprobs(skewed), trainer.policy.model)
    agreement.add({"mine": torch.tensor([1.0, 2])})
    close([agreement.reduce(trainer.ranks)[name] for name in ("token_mult_prob_error", "mine")], [math.e**2, 1.5], 1e-4)
    ((error, worst, logprobs),) = agreement.worst(trainer.ranks)
    close([error, *logprobs], [math.e**2, *plain_logprobs(plain, [off]).tolist()], 1e-4)
    close(agreement.seen[0][2], off.logprobs[off.chosen])
    path = trainer.run.folder / "mismatch/step_1.jsonl"
    assert str(path) in trainer.save_worst(agreement, 7.0) and places([worst]) == places([off])
    assert {"batch_error": 7, "token_ids": off.token_ids.tolist()}.items() <= read_jsonl(path)[0].items()

    metrics = trainer.optimise(trainer.make_batches(samples[:4]), samples[:4], 0.02)
    close([metrics["loss"], metrics["grad_norm"]], plain_update(plain, samples[:4], 0.02), 1e-3)
    assert (metrics["updates"], metrics["trained_tokens"], metrics["judged_tokens"]) == (1, tokens[0], tokens[0])
    close(trainer.policy.logprobs(pack)[0], plain_logprobs(plain, pack.samples), 1e-3)
    close(trainer.reference.logprobs(pack)[0], plain_logprobs(plain_model(model), pack.samples), 1e-4)


def check_subclasses_and_generating_after_training(folder, model):
    events, rollouts = [], []

    class MyEngine(tg.Engine):
        def sync(self, weights, version):
            events.append(f"weights {version}")
            super().sync(weights, version)

        def parameters(self, sample, sampling, seed):
            return super().parameters(sample, dataclasses.replace(sampling, max_new_tokens=3), seed)

        def finish(self, sample, reason):
            super().finish(sample, reason)
            sample.completion = "mine"

    class MyTrainer(tg.Trainer):
        def fill_batch(self, step):
            events.append(f"fill {step}")
            return super().fill_batch(step)[0], {"filled": step}

        def assign_advantages(self, samples):
            for sample in samples:
                sample.advantage = sample.index - 1.0

        def update(self, samples, lr):
            events.append("update")
            rollouts.append(samples)
            return super().update(samples, lr if len(rollouts) == 1 else 0.0) | {"mine": lr}

        def sync(self):
            events.append("sync")
            super().sync()

        def validate(self, step):
            return super().validate(step) | {"val/mine": step + 10}

    # An engine that sleeps gives up its weights for the export, and must get them back.
    config, plain = validated_config(folder, model, "vllm.sleep=true"), plain_model(model)
    with patch.object(tg, "Engine", MyEngine):
        trainer = MyTrainer(config, tg.Run(config))
    trainer.train()
    assert events[:10] == [
        "sync",
        "weights 0",
        "fill 1",
        "update",
        "sync",
        "weights 1",
        "fill 2",
        "update",
        "sync",
        "weights 2",
    ]
    lines = read_jsonl(folder / "run/metrics.jsonl")
    logged = [[line.get(name) for name in ("train/filled", "train/mine", "val/mine")] for line in lines]
    assert logged == [[None, None, 10], [1, 0.01, None], [2, 0.01, 12]]
    assert [(sample.advantage, sample.completion) for sample in rollouts[0]] == [(n - 1, "mine") for n in range(4)] * 2
    assert max(sample.length for sample in rollouts[0]) == 3 and isinstance(trainer.engine, MyEngine)
    has(trainer, steps_done=2, steps_saved=2)
    plain_update(plain, rollouts[0], 0.01)
    assert close_tensors(load_file(folder / "run/final/model.safetensors"), plain.state_dict())
    assert is_drawn_from(plain, rollouts[1]) and not is_drawn_from(plain, rollouts[0])
    (group,) = trainer.engine.generate([tg.start_group(trainer.prompts[0], 0, 4)], trainer.sampling, 1)
    assert is_drawn_from(plain, group) and trainer.engine.version == 2
    assert is_drawn_from(plain, trainer.roll_out({0: trainer.prompts[0]}, 4, trainer.sampling, 1, 2))


OVERRIDDEN = """
    load_source plan_memory check_start is_validated lacks_validation draws timed memory_metrics roll_out complete
    make_batches score_ahead optimise probe check_agreement
""".split()  # noqa: SIM905


def check_the_loop_calls_what_a_program_overrides(folder, model):
    called = set()

    def noting(name):
        return lambda self, *args, **kwargs: called.add(name) or getattr(tg.Trainer, name)(self, *args, **kwargs)

    def doubled_losses(*args, **kwargs):
        losses, statistics = token_losses(*args, **kwargs)
        return 2 * losses, statistics

    def colder(groups, sampling, *rest):
        return generate(groups, dataclasses.replace(sampling, temperature=0.05), *rest)

    config, token_losses = validated_config(folder, model, "grpo.max_num_steps=1"), tg.token_losses
    trainer = type("MyTrainer", (tg.Trainer,), {name: noting(name) for name in OVERRIDDEN})(config, tg.Run(config))
    trainer.train()
    assert sorted(called) == sorted(OVERRIDDEN)
    with patch.object(tg, "learning_rate", lambda *_: 0.0):
        usual = trainer.step(2)["train/grad_norm"]
        with patch.object(tg, "token_losses", doubled_losses):
            close(trainer.step(2)["train/grad_norm"], 2 * usual)
    generate, trainer.engine.generate = trainer.engine.generate, colder
    with patch.object(trainer, "save_worst", lambda *_: " Mine."), raises(tg.Disagreement, "not applied. Mine."):
        trainer.step(2)
