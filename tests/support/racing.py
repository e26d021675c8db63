"""Jobs in which the trainer computes on another CUDA stream than ZeRO-3 reduces on.

racing.py delayed MODEL OUTPUT.json ARGS...  the policy alone, with ZeRO-3's stream held back
racing.py own|side OUTPUT.json ARGS...       a whole run, on the stream that the trainer keeps or on vLLM's

In float16, the gradient of a whole run's second update overflows once.
"""

import json
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import oracle
import sharing
from overflows import plant_overflows
from samples import make_group

import train_grpo

DELAY_CYCLES = 100_000_000  # about 50 ms


def whole_gradient(policy, dtype=torch.float32):
    from deepspeed.utils import safe_get_full_grad

    named = policy.lm.named_parameters()
    factor = policy._loss_scale.factor or 1
    return {name: (safe_get_full_grad(parameter) / factor).to("cpu", dtype) for name, parameter in named}


def hold_back_reductions(zero, computing):
    """Each reduction begins late. Meanwhile the computing stream writes over any gradient that it may reuse."""
    reduce = zero._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads

    def late(dtype):
        sizes = [parameter.grad.numel() for parameter in zero.ipg_buckets[dtype].params]
        with torch.cuda.stream(zero.reduce_and_partition_stream):
            torch.cuda._sleep(DELAY_CYCLES)
        reduce(dtype)
        with torch.cuda.stream(computing):
            scribbles = [torch.full([size], 1e3, dtype=torch.bfloat16, device="cuda") for size in sizes * 8]
        del scribbles

    zero._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads = late


def delayed(model, output, *more):
    """The norm that an update sees, with no wait of the test's own between the last pack and the step."""
    train_grpo.BUCKET_ELEMENTS = 50_000
    overrides = [f"model.name={model}", "data.train=unused", "model.compile=false", "packing.tokens=256"]
    config = train_grpo.load_config(None, [*overrides, "loss.use_importance_sampling_correction=false", *more])
    ranks, files = train_grpo.Ranks(), train_grpo.ModelFiles(config.model)
    outline = train_grpo.build_outline(config.model, files, gpu=True)
    plan = train_grpo.plan_memory(config, train_grpo.ModelShape.of(outline, outline.dtype), ranks.size, None, 128)
    policy = train_grpo.Policy(config, files, outline, plan, ranks)
    samples = [sample for number in range(4 * ranks.size) for sample in make_group(number, 20, [40, 60, 90])]
    for number, sample in enumerate(samples):
        sample.advantage = (-1.0) ** number

    def norm():
        with policy._zero.summing():
            for pack in policy.make_packs(samples):
                policy.accumulate(pack, config.loss, 1000)
        return policy.step(lr=0)

    norms = {"in order": norm()}
    torch.cuda.synchronize()
    torch.cuda.set_stream(side := torch.cuda.Stream())
    norms["side stream"] = norm()
    hold_back_reductions(policy.zero.optimizer, side)
    norms["held back"] = norm()
    if ranks.first:
        Path(output).write_text(json.dumps(norms))


def whole_run(stream, output, *arguments):
    """At a learning rate too small to change a weight, so that model.name stands for the policy in every step."""
    config = train_grpo.parse_arguments([*arguments, "logger.verbose=true"])
    start_engine, gradients = train_grpo.Engine.__init__, []

    def start_on_vllms_stream(*args):
        from vllm.utils import torch_utils

        torch_utils._current_stream_tls.value = None  # forget the streams that ZeRO-3 has set
        torch_utils.current_stream()
        start_engine(*args)

    if stream == "side":
        train_grpo.Engine.__init__ = start_on_vllms_stream
    run = train_grpo.Run(config)
    trainer = train_grpo.Trainer(config, run)
    step = trainer.policy.step

    def recording_step(lr):
        gradient = whole_gradient(trainer.policy, torch.bfloat16)
        norm = step(lr)  # which raises after an overflow
        gradients.append(gradient)
        return norm

    trainer.policy.step = recording_step
    if config.model.dtype == "float16":
        plant_overflows(trainer, {2: 1})
    trainer.export = lambda: None
    trainer.train()
    torch.cuda.empty_cache()
    if run.first:
        if config.model.dtype != "float16":
            torch.set_float32_matmul_precision("high")  # TF32, which is still eight times finer than bfloat16
        plain = oracle.gradients_in_small_batches(run.folder, trainer.ranks.device)
        gaps = [oracle.relative_error(seen, expected) for seen, expected in zip(gradients, plain, strict=True)]
        on_side = trainer.ranks.gpu and torch.cuda.current_stream() != torch.cuda.default_stream()
        Path(output).write_text(json.dumps({"stream": "side" if on_side else "own", "gaps": gaps}))
    trainer.ranks.fence()


if __name__ == "__main__":
    sharing.share_cards()
    if sys.argv[1] == "delayed":
        delayed(*sys.argv[2:])
    else:
        whole_run(*sys.argv[1:])
    torch.distributed.destroy_process_group()
