"""A live program against the released policy, outside a trainer. See released_usage.py."""

import torch
from released_examples import (
    close_tensors,
    live_config,
    plain_logprobs,
    plain_model,
    plain_update,
    same_tensors,
    sample_of,
)
from released_usage import close, has
from safetensors.torch import load_file

import train_grpo as tg

NORM = "model.norm.weight"
PLAN = (8, False, True, False, 2**24, 64, 64)  # packs of 8 tokens


def make_policy(folder, model, **options):
    config = live_config(folder, model, "seed=5")
    files = tg.ModelFiles(config.model)
    outline = tg.build_outline(config.model, files, False)
    return tg.Policy(config, files, outline, tg.MemoryPlan(*PLAN), tg.Ranks(), **options)


def copied(pairs):
    return {name: tensor.clone() for name, tensor in pairs}


def drawn_from(plain):
    samples = [sample_of(range(20, 22 + n), n, advantage=advantage) for n, advantage in enumerate([1.0, -2.0, 0.5])]
    for sample in samples:
        sample.logprobs[sample.chosen] = plain_logprobs(plain, [sample]).tolist()
    return samples


def check_loading(folder, model):
    policy, stored = make_policy(folder, model, frozen=True, load=False), load_file(model / "model.safetensors")
    has(policy, version=0, packed=True, share_prompts=True, seed=5, plan=tg.MemoryPlan(*PLAN))
    assert policy.zero.module is policy.model and policy.model.lm is policy.lm and policy.files.folder == model
    assert policy.ranks.size == 1 and not any(parameter.requires_grad for parameter in policy.lm.parameters())
    policy.load()
    assert same_tensors(copied(policy.weights()), stored)
    policy.fill(NORM, filled := torch.zeros(128), tg.open_checkpoint(policy.files))
    close(filled, stored[NORM])
    for bucket in policy.buckets(modifier_rank=0):
        if NORM in bucket:
            bucket[NORM].fill_(2)
    changed = copied(pair for bucket in policy.buckets() for pair in bucket.items())
    assert same_tensors(changed, stored | {NORM: torch.full([128], 2.0)})


def check_an_update_and_its_undoing(folder, model):
    policy, plain = make_policy(folder, model), plain_model(model)
    zero, reduction = policy.zero.optimizer, "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads"
    delattr(zero, reduction)
    tg.shorten_gradient_path(zero, policy.ranks)
    assert reduction in vars(zero)
    saved, packs = (
        {key: part.clone() for key, _, part in policy.shards()},
        policy.make_packs(samples := drawn_from(plain)),
    )
    assert [[sample.group for sample in pack.samples] for pack in packs] == [[2], [1], [0]]
    for pack in packs:
        close(policy.logprobs(pack).logprobs, pack.sampled, 1e-4)
        close(policy.accumulate(pack, tg.LossConfig(), 9).logprobs, pack.sampled, 1e-4)
    close(policy.step(0.02), plain_update(plain, samples, 0.02)[1], 1e-4)
    assert policy.version == 1 and close_tensors(copied(policy.weights()), plain.state_dict())
    shards = {key: (span, part) for key, span, part in policy.shards()}
    assert shards[f"weights/{NORM}"][0] == range(128) and len(shards) == 3 * len(plain.state_dict())
    close(shards[f"exp_avg/{NORM}"][1], 0.1 * plain.get_parameter(NORM).grad)
    policy.restore(lambda key, span: saved[key][span.start : span.stop], 7)
    assert policy.version == 7 and same_tensors(copied(policy.weights()), load_file(model / "model.safetensors"))
    assert policy.state.steps[0] == 7 and not policy.state.groups[0]["exp_avg"].any()


def check_optimizer_state(folder, model):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = True
    tg.skip_deepspeed_cpu_build()
    assert deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] is False
    settings = tg.zero3_config(live_config(folder, model), tg.MemoryPlan(*PLAN), torch.float32, tg.Ranks())
    linear, state, adopted = torch.nn.Linear(2, 1, bias=False), tg.OptimizerState(), tg.OptimizerState()
    has(state, groups=[], steps=[], KINDS=("weights", "exp_avg", "exp_avg_sq"))
    weights = linear.weight[0].tolist()
    with state.attached(False):
        zero = deepspeed.initialize(model=linear, optimizer=torch.optim.AdamW(linear.parameters()), config=settings)[0]
    assert state.groups[0]["weights"].tolist() == weights
    adopted.adopt(zero.optimizer, True)
    zero.backward(zero(torch.tensor([1.0, 2])).sum(), scale_wrt_gas=False)
    zero.step()
    close(adopted.groups[0]["exp_avg"], [0.1, 0.2])
    assert (adopted.steps, state.steps) == ([1], [0])
