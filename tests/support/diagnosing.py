"""Diagnose several set-ups in one launch: `diagnosing.py QUEUE` (job_queue.py).

A job's option `fault` names the function below that plants one.
"""

import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "launch")]
import cpu_fp8  # noqa: E402
import cpu_kernels  # noqa: E402
import job_queue  # noqa: E402
from driver import forget_vllm_groups  # noqa: E402

import diagnose  # noqa: E402
import train_grpo  # noqa: E402

STALE = "model.layers.1.mlp.down_proj.weight"


def after(target, name, action):
    original = getattr(target, name)

    def both(self, *args, **kwargs):
        result = original(self, *args, **kwargs)
        action(self)
        return result

    return patch.object(target, name, both)


def reloading_through(tamper):
    reload = train_grpo.Engine.reload

    def tampered(engine, weights):
        reload(engine, ((name, tamper(engine, tensor) if name == STALE else tensor) for name, tensor in weights))

    return patch.object(train_grpo.Engine, "reload", tampered)


def stale_tensor():
    return reloading_through(lambda engine, tensor: vars(engine).setdefault("first_value", tensor.clone()))


def shuffled_tensor():
    """The sync's own check cannot see this."""
    return reloading_through(lambda _, tensor: tensor.roll(1, 1))


def slightly_shuffled_tensor():
    """Nor do the logprobs show this."""

    def swap_the_closest_values(_, tensor):
        flat = tensor.flatten().clone()
        values, places = flat.sort()
        at = int(values.diff().where(values.diff() > 0, 1).argmin())
        flat[places[[at, at + 1]]] = values[[at + 1, at]]
        return flat.view_as(tensor)

    return reloading_through(swap_the_closest_values)


def experts_of_other_tokens():
    finish = train_grpo.Engine.finish

    def shifted(engine, sample, reason):
        sample.experts = np.roll(sample.experts, 1, 0)
        finish(engine, sample, reason)

    return patch.object(train_grpo.Engine, "finish", shifted)


def bursts_mix_up_logprobs():
    join = train_grpo.DecodeBursts.join

    def mixed_up(steps):
        output = join(steps)
        if len(steps) > 1 and output.logprobs:
            output.logprobs.logprobs[:] = np.roll(output.logprobs.logprobs, 1, 0)
        return output

    return patch.object(train_grpo.DecodeBursts, "join", staticmethod(mixed_up))


def wrong_temperature():
    parameters = train_grpo.Engine.parameters

    def untempered(*args):
        result = parameters(*args)
        result.temperature = 1.0
        return result

    return patch.object(train_grpo.Engine, "parameters", untempered)


def trainer_temperature():
    init = train_grpo.ChunkedHead.__init__
    return patch.object(
        train_grpo.ChunkedHead, "__init__", lambda self, a, b, _, *rest, **named: init(self, a, b, 0.8, *rest, **named)
    )


def trainer_without_top_p():
    return patch.object(
        train_grpo, "find_cut", lambda logits, *_: (logits.amin(1, keepdim=True), torch.ones(len(logits), 1))
    )


def bfloat16_rotary():
    return after(train_grpo.Policy, "__init__", lambda policy: policy.lm.model.rotary_emb.bfloat16().float())


def engine_bfloat16_rotary():
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase as Rotary

    compute = Rotary._compute_inv_freq
    return patch.object(Rotary, "_compute_inv_freq", lambda *args: compute(*args).bfloat16().float())


def engine_clamps_positions():
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase as Rotary

    compute = Rotary._compute_cos_sin_cache
    return patch.object(Rotary, "_compute_cos_sin_cache", lambda self: compute(self)[torch.arange(256).clamp(max=150)])


def stale_prefix_cache():
    from vllm import LLM

    return patch.object(LLM, "reset_prefix_cache", return_value=True)


def broken_prompt_sharing():
    build = train_grpo.Pack.build

    def restarting_positions(*args):
        pack = build(*args)
        pack.positions = torch.cat(
            [torch.arange(n, device=pack.rows.device) for n in pack.query_bounds.diff().tolist()]
        )
        return pack

    return patch.object(train_grpo.Pack, "build", restarting_positions)


def main(jobs):
    ranks = train_grpo.Ranks()
    for job in jobs:
        config = train_grpo.load_config(job["config"], job["overrides"])
        (folder := Path(config.output_dir) / "diagnosis").mkdir(parents=True, exist_ok=True)
        planted = globals()[job["fault"]]() if job.get("fault") else nullcontext()
        with planted, cpu_kernels.supplied(), cpu_fp8.supplied(config.vllm.quantization):
            diagnose.diagnose(config, None, 32, folder, ranks, print)
        forget_vllm_groups()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(job_queue.follow(sys.argv[-1]))
