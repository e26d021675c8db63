"""Faults planted in a live trainer. Each reports the error that it caused, and whether the weights moved."""

import itertools
from contextlib import closing, nullcontext
from unittest.mock import patch

import torch

import train_grpo

K_PROJ = "model.layers.1.self_attn.k_proj.weight"
O_PROJ = "model.layers.1.self_attn.o_proj.weight"
NORM = "model.layers.0.input_layernorm.weight"


def snapshot(trainer):
    return {name: tensor.clone() for name, tensor in trainer.policy.weights()}


def sync_through(trainer, tamper):
    """Sync, with `tamper` between the trainer's stream and vLLM's own loader."""
    (model,) = trainer.engine.llm.apply_model(lambda model: model)
    load = model.load_weights
    with patch.object(model, "load_weights", lambda weights: load(tamper(weights))):
        trainer.engine.sync(trainer.policy.weights(), trainer.policy.version)


def healthy(trainer):
    trainer.step(50)


def stale_tensor(trainer):
    old = snapshot(trainer)[K_PROJ]
    trainer.step(50)
    trainer.before = snapshot(trainer)
    sync_through(trainer, lambda weights: ((n, old if n == K_PROJ else t) for n, t in weights))


def two_values_off_by_one_bit(trainer):
    def nudge(tensor):
        bits = tensor.clone().view(torch.int32 if tensor.dtype == torch.float32 else torch.int16)
        bits[3] += 1
        bits[4] -= 1
        return bits.view(tensor.dtype)

    sync_through(trainer, lambda weights: ((n, nudge(t) if n == NORM else t) for n, t in weights))


def engine_drops_a_layer(trainer):
    with patch.object(trainer.engine, "sync"):
        trainer.step(50)
    trainer.before = snapshot(trainer)
    sync_through(trainer, lambda weights: ((n, t) for n, t in weights if n != NORM))


def trainer_omits_part_of_a_fused_tensor(trainer):
    trainer.engine.sync(((n, t) for n, t in trainer.policy.weights() if n != K_PROJ), trainer.policy.version)


def missed_sync(trainer):
    with patch.object(trainer, "sync"):
        trainer.step(50)
        trainer.before = snapshot(trainer)
        trainer.step(51)


def prefix_cache_kept(trainer):
    with patch.object(trainer.engine.llm, "reset_prefix_cache", return_value=False):
        trainer.engine.sync(trainer.policy.weights(), trainer.policy.version)


def wrong_temperature(trainer):
    with patch.object(trainer, "sampling", train_grpo.Sampling(2.0, trainer.sampling.max_new_tokens)):
        trainer.step(50)


def wrong_temperature_with_tied_rewards(trainer):
    with patch.object(train_grpo, "group_advantages", lambda rewards: [0.0] * len(rewards)):
        wrong_temperature(trainer)


def one_engine_broken_and_tied(trainer):
    broken, update = trainer.ranks.size - 1, trainer.update

    def tie_its_groups(samples, lr):
        for sample in samples:
            sample.advantage *= sample.engine != broken
        return update(samples, lr)

    with patch.object(trainer, "update", tie_its_groups):
        (wrong_temperature if trainer.ranks.rank == broken else healthy)(trainer)


def nan_in_the_reference(trainer):
    with patch.object(trainer, "reference") as reference:
        reference.logprobs = lambda pack: [pack.sampled * torch.nan]
        trainer.step(50)


def nan_in_the_engine(trainer):
    trainer.engine.tensors([])[NORM].fill_(torch.nan)
    trainer.step(50)


def nan_in_the_trainer(trainer):
    with trainer.policy.lm.model.norm.register_forward_hook(lambda _, __, hidden: hidden * torch.nan):
        trainer.step(50)


def only_the_training_pass_is_wrong(trainer):
    def scale(_, __, hidden):
        return hidden * 3 if torch.is_grad_enabled() else hidden

    with trainer.policy.lm.model.norm.register_forward_hook(scale):
        trainer.step(60)


def infinite_gradient(trainer):
    def poison(_, __, hidden):
        hidden.register_hook(lambda gradient: gradient * torch.inf)

    with trainer.policy.lm.model.norm.register_forward_hook(poison):
        trainer.step(50)


def gradient_times(factor, trainer):
    def scale(_, __, hidden):
        hidden.register_hook(lambda gradient: gradient * factor)

    with trainer.policy.lm.model.norm.register_forward_hook(scale):
        return trainer.step(50)


def huge_gradient(trainer):
    gradient_times(1e6, trainer)


def large_gradient(trainer):
    with patch.object(trainer.run, "say") as say:
        metrics = gradient_times(100, trainer)
    spikes = {name: value for name, value in metrics.items() if name.startswith("train/grad_norm_")}
    return {"said": [call.args[0] for call in say.call_args_list]} | spikes


def trainer_works_during_generation(trainer):
    groups = [[train_grpo.Sample.start(trainer.prompts[0], number, 0)] for number in range(4)]
    head_start = trainer.sampling.max_new_tokens - 1  # or all might end in one step, and leave the engine idle
    groups[0][0].extend([10] * head_start, [0.0] * head_start, trainer.policy.version)
    with closing(trainer.engine.generate(groups, trainer.sampling, 0)) as finished:
        next(finished)
        next(trainer.policy.weights())


def on_last_rank(trainer, target, name, replacement):
    return patch.object(target, name, replacement) if trainer.ranks.rank == trainer.ranks.size - 1 else nullcontext()


def one_rank_gets_another_prompt(trainer):
    start = train_grpo.Sample.start

    def mistaken(prompt, group, index):
        sample = start(prompt, group, index)
        sample.token_ids = sample.token_ids + (index == 2)
        return sample

    with on_last_rank(trainer, train_grpo.Sample, "start", mistaken):
        trainer.step(50)


def one_rank_draws_another_token(trainer):
    from vllm.v1.sample.sampler import Sampler

    forward, calls = Sampler.forward, itertools.count()

    def mistaken(*args, **kwargs):
        output = forward(*args, **kwargs)
        if next(calls) == 2:
            output.sampled_token_ids[0] += 1
            output.logprobs_tensors.logprob_token_ids[0, 0] = output.sampled_token_ids[0, 0]
        return output

    with on_last_rank(trainer, Sampler, "forward", mistaken):
        trainer.step(50)


def one_rank_holds_a_wrong(name):
    def fault(trainer):
        reload = trainer.engine.reload

        def faulty(weights):
            reload(weights)
            trainer.engine.tensors([])[name].view(-1)[-1] += 1

        with on_last_rank(trainer, trainer.engine, "reload", faulty):
            trainer.engine.sync(trainer.policy.weights(), trainer.policy.version)

    fault.__name__ = f"one_rank_holds_a_wrong_{name.split('.')[-2]}"
    return fault


def quantised_tensor_left_behind(name):
    """As if vLLM had not copied the new one to where its CUDA graphs read it."""

    def fault(trainer):
        reload = trainer.engine.reload

        def faulty(weights):
            reload(weights)
            if trainer.ranks.rank == trainer.ranks.size - 1:
                held = trainer.engine.tensors([])[name]
                held.copy_(held.float() / 2)

        with patch.object(trainer.engine, "reload", faulty):
            trainer.engine.sync(trainer.policy.weights(), trainer.policy.version)

    fault.__name__ = f"quantised_{name.split('.')[-1]}_left_behind"
    return fault


def engine_skips_a_quantised_layer(trainer):
    sync_through(trainer, lambda weights: ((n, t) for n, t in weights if n != O_PROJ))


def one_bit_off_before_quantising(trainer):
    """Far too little to change the FP8 value."""

    def nudge(tensor):
        bits = tensor.clone().view(torch.int32 if tensor.dtype == torch.float32 else torch.int16)
        bits[0, 0] += 1
        return bits.view(tensor.dtype)

    sync_through(trainer, lambda weights: ((n, nudge(t) if n == O_PROJ else t) for n, t in weights))


WITH_FP8 = [
    healthy,
    stale_tensor,
    one_bit_off_before_quantising,
    engine_skips_a_quantised_layer,
    quantised_tensor_left_behind(O_PROJ),
    quantised_tensor_left_behind(f"{O_PROJ}_scale"),
    wrong_temperature,
]
WITHIN_AN_ENGINE = [
    healthy,
    stale_tensor,
    one_rank_holds_a_wrong("model.layers.1.input_layernorm.weight"),
    one_rank_holds_a_wrong("model.layers.1.self_attn.qkv_proj.weight"),
    one_rank_holds_a_wrong("model.layers.1.mlp.down_proj.weight"),
    one_rank_gets_another_prompt,
    one_rank_draws_another_token,
]
WITH_CARRY_OVER = [healthy, missed_sync, wrong_temperature, only_the_training_pass_is_wrong]
FAULTS = [
    healthy,
    trainer_works_during_generation,
    stale_tensor,
    two_values_off_by_one_bit,
    engine_drops_a_layer,
    trainer_omits_part_of_a_fused_tensor,
    missed_sync,
    prefix_cache_kept,
    wrong_temperature,
    wrong_temperature_with_tied_rewards,
    one_engine_broken_and_tied,
    nan_in_the_trainer,
    nan_in_the_reference,
    infinite_gradient,
    huge_gradient,
    large_gradient,
    nan_in_the_engine,
]


@patch.object(train_grpo, "group_advantages", lambda rewards: [(-1.0) ** n for n in range(len(rewards))])
def plant_each(trainer):
    """Advantages are fixed, so that every step has a gradient to stop."""
    outcomes, planted = {}, FAULTS if trainer.layout.engine_ranks == 1 else WITHIN_AN_ENGINE
    for fault in WITH_CARRY_OVER if trainer.carry else WITH_FP8 if trainer.config.vllm.quantization else planted:
        trainer.policy.zero.optimizer.zero_grad()
        trainer.engine.sync(trainer.policy.weights(), trainer.policy.version)
        trainer.before, message, seen = snapshot(trainer), None, None
        try:
            seen = fault(trainer)
        except train_grpo.GuardError as error:
            message = str(error)
        moved = any(not torch.equal(tensor, trainer.before[name]) for name, tensor in snapshot(trainer).items())
        outcomes[fault.__name__] = {"error": message, "moved": moved} | (seen or {})
    return outcomes
