"""Run several trainings in one launch, and record what the oracle needs: `driver.py QUEUE` (job_queue.py).

Each job's folder gets updates.pt, with the weights and the gradient at every optimizer step, and passes.json.
rewarded_by_R.json lists the samples that rank R scored.
With carry-over, versions.json says which weights drew each token, and readings.json when vLLM was given a sample.
routes.json compares the experts that each side used.

A job's options, given with launching.with_options():
    contrary  the engine chooses unusual experts
    bursts    write bursts.json: the same requests with both kinds of multi-step decode
    host      note where the host waits for the GPU, and write bursts.json
    overflows {update: count}: so often, that update's float16 gradient overflows on the last rank alone
    growth    the loss scale's GROWTH_PERIOD
    syncs     after training, sync 100 times, and write all of the trainer's weights to held.pt
    turns     after training, extend finished samples by a second turn, and write turns.json
    flips     after training, change one value in each tensor of the engine in turn, and write flips.json
    faults    after training, plant each fault of faults.py in turn, and write faults.json
    override  replace Trainer.update, and write the tokens that the last rank is given to given.json
    traffic   count the last step's collectives, and write them with the dry run's to traffic.json
    public    drive vLLM as an untested version, through its public interfaces, and have it schedule ahead
    images    count how often each image is encoded. After training, plant vision_faults.py's, and write faults.json
"""

import fractions
import json
import sys
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from torch.multiprocessing.reductions import StorageWeakRef

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import counting
import cpu_experts
import cpu_fp8
import cpu_kernels
import faults
import job_queue
import routing
import sharing
import vision_faults
from overflows import plant_overflows

import train_grpo


def observe(trainer, gradients):
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad

    updates, passes, policy = [], Counter(), trainer.policy
    step = policy.step

    def recording_step(lr):
        named = {name: p for name, p in policy.lm.named_parameters() if p.requires_grad}
        weights = {name: safe_get_full_fp32_param(p).to("cpu", copy=True) for name, p in named.items()}
        factor = policy._loss_scale.factor or 1
        gradient = {name: safe_get_full_grad(p).cpu() / factor for name, p in named.items()}
        norm = step(lr)  # which raises after an overflow
        updates.append({"weights": weights, "gradient": gradient})
        return norm

    def count(name, method):
        def counted(pack, *args):
            passes.update({name: 1, "tokens": len(pack.token_ids)})
            return method(pack, *args)

        return counted

    def watched(weights):
        """Whoever keeps a tensor of the stream, or a view of it, keeps its storage alive."""
        storages = {}
        for name, tensor in weights:
            tensor = tensor.clone()
            storages[name] = StorageWeakRef(tensor.untyped_storage()), tensor.numel()
            alive = sum(elements for storage, elements in storages.values() if not storage.expired())
            passes["most elements alive in a sync"] = max(passes["most elements alive in a sync"], alive)
            yield name, tensor
        passes["elements"] = sum(elements for _, elements in storages.values())

    sync = trainer.engine.sync
    trainer.engine.sync = lambda weights, version: sync(watched(weights), version)
    if gradients:  # which takes gathers of its own
        policy.step = recording_step
    policy.logprobs = count("previous", policy.logprobs)
    policy.accumulate = count("train", policy.accumulate)
    if trainer.reference:
        trainer.reference.logprobs = count("reference", trainer.reference.logprobs)
    passes["misaligned matrices"] = sum(  # 8 values are 16 bytes in bfloat16
        p.ds_tensor.storage_offset() % 8 > 0 for p in policy.lm.parameters() if p.ds_numel % 8 == 0
    )
    passes["models"] = 1 + isinstance(trainer.reference, train_grpo.Policy)
    return updates, passes


def observe_rewards(trainer):
    rewarded, submit = [], trainer.scorer.submit

    def recording_submit(group, state):
        rewarded.extend([sample.group, sample.index] for sample in group)
        submit(group, state)

    trainer.scorer.submit = recording_submit
    return rewarded


def observe_versions(trainer):
    """Of the weights that drew each token, by draw and index."""
    versions, accept = {}, trainer._collector.accept

    def recording_accept(step, samples):
        whole = train_grpo._fetch_samples([samples], trainer.ranks)
        versions.update({f"{s.group}.{s.index}": s.versions[s.chosen].tolist() for s in whole})
        return accept(step, samples)

    trainer._collector.accept = recording_accept
    return versions


def override_update(trainer):
    given, update = [], trainer.update

    def reading_update(samples, lr):
        given.extend(sample.token_ids[sample.chosen].tolist() for sample in samples)
        if trainer.ranks.rank == trainer.ranks.size - 1:
            (trainer.run.folder / "given.json").write_text(json.dumps(given))
        return update(samples, lr)

    trainer.update = reading_update


def observe_readings(trainer):
    """By draw and index, the lengths at which a sample was submitted to vLLM, or pre-empted there."""
    readings, vllm = {}, trainer.engine.llm.llm_engine
    add_request, scheduler = vllm.add_request, vllm.engine_core.engine_core.scheduler
    preempt = scheduler._preempt_request

    def record(name, length):
        sample = name.split()[1].partition(".")[2]
        readings[sample] = [earlier for earlier in readings.get(sample, []) if earlier < length] + [length]

    def recording_add(name, prompt, parameters):
        if parameters.temperature == trainer.sampling.temperature:  # not a validation
            record(name, len(prompt["prompt_token_ids"]))
        return add_request(name, prompt, parameters)

    vllm.add_request = recording_add
    scheduler._preempt_request = lambda it, *a, **k: record(it.request_id, it.num_tokens) or preempt(it, *a, **k)
    return readings


def observe_pauses(trainer, passes):
    """Count the paused requests of which vLLM holds nothing, at each sync."""
    engine, sync = trainer.engine, trainer.sync
    requests = engine.llm.llm_engine.engine_core.engine_core.scheduler.requests

    def counting_sync(*args):
        for name, _ in engine.paused.values():
            passes["paused with a cache" if requests[name].num_computed_tokens else "paused without a cache"] += 1
        return sync(*args)

    trainer.sync = counting_sync


def observe_bursts(trainer, passes):
    if bursts := trainer.engine.bursts:
        join = bursts.join
        bursts.join = lambda steps: passes.update({"extra decode steps": len(steps) - 1}) or join(steps)
        if steps := bursts.graph_steps:
            launch = steps.launch
            steps.launch = lambda first, count: passes.update({"graph steps": count}) or launch(first, count)
    scheduler = trainer.engine.llm.llm_engine.engine_core.engine_core.scheduler
    preempt = scheduler._preempt_request
    scheduler._preempt_request = lambda *args, **options: passes.update(preemptions=1) or preempt(*args, **options)


def observe_host(trainer, passes):
    """What is compiled, and where a pack makes the host wait for the GPU.

    Packs are "first" in the first update. In the others, the "opening" one is followed by "later" ones.
    """
    policy, accumulate, opened = trainer.policy, trainer.policy.accumulate, set()

    def watched(*args):
        compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        counting = patch("torch.cuda.synchronize", wraps=torch.cuda.synchronize)
        with warnings.catch_warnings(record=True) as caught, counting as synchronize:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            scores = accumulate(*args)
            torch.cuda.set_sync_debug_mode("default")
        when = "first" if not policy.version else "later" if policy.version in opened else "opening"
        opened.add(policy.version)
        passes[f"{when} packs"] += 1
        passes[f"{when} compiled"] += torch._dynamo.utils.counters["stats"]["unique_graphs"] - compiled
        waits = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
        passes.update(f"{when} wait at {place}" for place in waits + ["synchronize"] * synchronize.call_count)
        return scores

    policy.accumulate = watched


def observe_kernels(trainer, passes):
    """What starting the engine on a GPU has chosen."""
    passes["left the default stream"] = int(torch.cuda.current_stream() != torch.cuda.default_stream())
    for module in trainer.engine.model.modules():
        if version := getattr(getattr(module, "impl", None), "vllm_flash_attn_version", None):
            passes[f"FlashAttention {version}"] += 1
    decoding = train_grpo._shipped_kernel("decode", "decode").__globals__["_attention_kernel"]
    passes["fused decode"] = int(bool(decoding.device_caches))  # it is compiled when the first graph is captured
    drawing = train_grpo._shipped_kernel("sampling", "draw").__globals__["_draw_kernel"]
    drawing.add_pre_run_hook(lambda *_, **__: passes.update(["fused sampling"]))


def both_kinds_of_burst(trainer, folder):
    """The same requests, with the steps of a burst as GraphSteps and as whole steps of vLLM's runner."""
    bursts, drawn = trainer.engine.bursts, []
    bursts.REQUESTS_PER_STEP = fractions.Fraction(1, 8)  # so that both cut the same bursts, and so round alike
    for steps in (bursts.graph_steps, None):
        bursts.graph_steps = steps
        samples = trainer.roll_out(dict(enumerate(trainer.prompts[:10])), 4, trainer.sampling, 0, 0)
        drawn.append([[sample.token_ids.tolist(), sample.logprobs.tolist()] for sample in samples])
    (folder / "bursts.json").write_text(json.dumps(drawn))


def second_turn(trainer, folder):
    """Extend finished samples past tokens that the policy did not choose, in groups that share one number."""
    groups = [[train_grpo.Sample.start(prompt, 0, 0)] for prompt in trainer.prompts[:3]]
    assert len(list(trainer.engine.generate(groups, train_grpo.Sampling(1.0, 3), 0))) == 3
    for (sample,) in groups:
        sample.extend([50, 51, 52], [0, 0, 0], 0)
        sample.chosen[-3:] = False
    before = [sample.token_ids.tolist() for (sample,) in groups]
    assert len(list(trainer.engine.generate(groups, train_grpo.Sampling(1.0, 8), 0))) == 3
    pack = train_grpo.Pack.build(groups, trainer.ranks.device)
    gap = (trainer.policy.logprobs(pack)[0] - pack.sampled).abs().max().item()
    after = [sample.token_ids.tolist() for (sample,) in groups]
    (folder / "turns.json").write_text(json.dumps({"before": before, "after": after, "gap": gap}))


def many_syncs(trainer, run):
    for _ in range(100):
        trainer.engine.sync(trainer.policy.weights(), trainer.policy.version)
    held = {name: tensor.clone() for bucket in trainer.policy.buckets() for name, tensor in bucket.items()}
    if run.first:
        torch.save(held, run.folder / "held.pt")


def flip_each_tensor(trainer, folder):
    """By the name of each parameter and stored buffer of the engine, whether the sync's check notices a change."""
    engine, noticed = trainer.engine, {}
    with patch.object(engine, "check_weights", wraps=engine.check_weights) as check:
        engine.sync(trainer.policy.weights(), trainer.policy.version)
    for name, tensor in engine.model.state_dict().items():
        if not name.endswith(("._k_scale", "._v_scale", "._q_scale", "._prob_scale")):  # of a quantised KV cache
            before = tensor.clone()
            tensor.view(-1)[0] += 0.01
            try:
                engine.check_weights(*check.call_args.args)
                noticed[name] = False
            except train_grpo.GuardError:
                noticed[name] = True
            tensor.copy_(before)
    (folder / "flips.json").write_text(json.dumps(noticed))


@contextmanager
def as_an_untested_version():
    """With the next step begun before the last one's output is read, which is vLLM's default only on a GPU."""
    from vllm.platforms.cpu import CpuPlatform

    settle = CpuPlatform.check_and_update_config

    def settle_and_schedule_ahead(settings):
        settle(settings)
        settings.scheduler_config.async_scheduling = settings.parallel_config.data_parallel_size == 1

    with (
        patch.dict(train_grpo._PINNED_VERSIONS, vllm="0.0"),
        patch.object(train_grpo, "_NEWEST_VLLM", "0.0"),
        patch.object(CpuPlatform, "check_and_update_config", staticmethod(settle_and_schedule_ahead)),
    ):
        yield


def forget_vllm_groups():
    """The next model may need others, such as one for experts. Some models also change vLLM's cached rotary layers."""
    from vllm.distributed import destroy_model_parallel
    from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT

    destroy_model_parallel()
    _ROPE_DICT.clear()


def main(jobs):
    sharing.share_cards()
    train_grpo.BUCKET_ELEMENTS = 50_000  # so that a tiny model takes many buckets, chunks and shards
    train_grpo.HEAD_CHUNK_LOGITS = 300 * 16 * 20
    train_grpo.EXPORT_SHARD_BYTES = 500_000
    for job in jobs:
        config = train_grpo.parse_arguments(["--config", job["config"], "logger.verbose=true", *job["overrides"]])
        run = train_grpo.Run(config)
        with (
            cpu_kernels.supplied(),
            cpu_experts.supplied(config.vllm.expert_parallel_size > 1),
            cpu_fp8.supplied(config.vllm.quantization),
            routing.contrary_engine(job.get("contrary")),
            as_an_untested_version() if job.get("public") else nullcontext(),
        ):
            trainer = train_grpo.Trainer(config, run)
            updates, passes = observe(trainer, gradients=not job.get("traffic"))
            if job.get("overflows"):
                plant_overflows(trainer, job["overflows"])
            if job.get("growth"):
                trainer.policy._loss_scale.GROWTH_PERIOD = job["growth"]
            rewarded = observe_rewards(trainer)
            versions = observe_versions(trainer) if trainer.carry else None
            readings = observe_readings(trainer) if config.grpo.keeps_kv_cache else {}
            passes["steps at once"] = trainer.engine.llm.llm_engine.vllm_config.max_concurrent_batches
            observe_bursts(trainer, passes)
            observe_pauses(trainer, passes)
            if trainer.ranks.gpu:
                observe_kernels(trainer, passes)
            if job.get("host"):
                observe_host(trainer, passes)
            routes = routing.compare_sides(trainer) if config.model.routing_replay else {}
            if job.get("images"):
                vision_faults.count_encodings(trainer, passes)
            if job.get("override"):
                override_update(trainer)
            counts = counting.count_the_last_step(trainer) if job.get("traffic") else None
            trainer.train()
        if counts:
            counting.write_beside_the_estimate(counts, trainer)
        (run.folder / f"rewarded_by_{trainer.ranks.rank}.json").write_text(json.dumps(rewarded))
        assert not trainer.engine.llm.llm_engine.has_unfinished_requests(), "vLLM still tracks finished requests"
        readings = {sample: lengths for share in trainer.ranks.gather(readings) for sample, lengths in share.items()}
        if run.first:
            (run.folder / "readings.json").write_text(json.dumps(readings))
            torch.save(updates, run.folder / "updates.pt")
            (run.folder / "versions.json").write_text(json.dumps(versions))
            (run.folder / "routes.json").write_text(json.dumps(routes))
            (run.folder / "passes.json").write_text(json.dumps(passes))
        if job.get("host") or job.get("bursts"):
            both_kinds_of_burst(trainer, run.folder)
        if job.get("syncs"):
            many_syncs(trainer, run)
        if job.get("flips"):
            flip_each_tensor(trainer, run.folder)
        if job.get("turns"):
            second_turn(trainer, run.folder)
        with cpu_fp8.supplied(config.vllm.quantization):
            outcomes = faults.plant_each(trainer) if job.get("faults") else {}
        if job.get("images"):
            with cpu_kernels.supplied():
                outcomes = vision_faults.plant_each(trainer)
        if run.first:
            (run.folder / "faults.json").write_text(json.dumps(outcomes))
        for task in trainer._inputs._tasks:
            if agents := getattr(task.dialogues, "processes", None):
                agents.close()
        forget_vllm_groups()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(job_queue.follow(sys.argv[-1]))
