"""Train with verl on the benchmark's workload, and write metrics.jsonl under this trainer's names.

compare.py starts it with the Python of verl's own environment (verl_requirements.txt), with the workload as JSON.
"""

import importlib.util
import json
import os
import sys
import threading
import time
from pathlib import Path

from workload import LEARNING_RATE

HERE = Path(__file__).resolve().parent
STARTED = time.monotonic()
ENVIRONMENT = {
    # What verl's launcher sets for its Ray job. Set there, it would make Ray discard the workers that it starts ahead.
    "TRANSFER_QUEUE_ENABLE": "1",
    "TOKENIZERS_PARALLELISM": "true",
    "VLLM_LOGGING_LEVEL": "WARN",
    # Those workers import verl while this process does. Ray would limit their threads only afterwards.
    "RAY_preload_python_modules": "verl.trainer.ppo.v1",
    "OMP_NUM_THREADS": "1",
    "RAY_num_workers_soft_limit": "32",  # or it ends some of them before verl asks for them
    # Both compile at start-up, and this workload uses neither.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "LIGER_KERNEL_IMPL_ROPE": "nvidia-triton",  # Liger rates its CuTe kernel as no faster on Hopper
}
LOCAL_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what keeps Ray on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def settings(work, has_flash_attn):
    """What differs from verl's defaults. The choices for speed follow its performance tuning guide."""
    samples = work["prompts"] * work["group"]
    prompt_length = max(1024, (work["prompt_tokens"] or 0) + 64)
    length = prompt_length + work["max_new_tokens"]
    pack = max(16384, length)  # about 31 GiB of activations in the reference model
    prompts = str(Path(work["folder"], "prompts.jsonl"))
    model = {
        "path": work["model"],
        "use_remove_padding": True,
        "use_liger": True,
        "use_fused_kernels": True,
        # The torch head makes float32 logits, and Liger's compiles again for other numbers of tokens.
        "fused_kernel_options.impl_backend": "triton",
        "enable_gradient_checkpointing": False,
    }
    if not has_flash_attn:
        model |= {"external_lib": "verl_attention", "override_config.attn_implementation": "torch_varlen"}
    actor = {
        "strategy": "fsdp2",
        "optim.lr": LEARNING_RATE,
        "ppo_mini_batch_size": work["prompts"],  # one update a step
        "use_dynamic_bsz": True,
        "ppo_max_token_len_per_gpu": pack,
        "fsdp_config.reshard_after_forward": False,
        "fsdp_config.use_no_sync_for_gradient_accumulation": True,
        # Triton compiles once for multiples of 16 and once for other sizes, which could fall into a timed step.
        "pad_to_length": True,
        "fsdp_config.pad_to_length_bucket": 16,
    }
    rollout = {
        "name": "vllm",
        "n": work["group"],
        "tensor_model_parallel_size": 1,
        "max_model_len": length,
        "max_num_seqs": min(samples, 1024),
        "cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32, 48, *range(64, min(samples, 1024) + 32, 32)],  # as ours
        # With the engine's logprobs, algorithm.rollout_correction.bypass_mode would save a forward pass. But they
        # add to the time that vLLM's one front-end process spends on each token, which generation may wait for.
        "calculate_log_probs": False,
        "log_prob_max_token_len_per_gpu": 2 * pack,
        "engine_kwargs.vllm.enable_flashinfer_autotune": False,
        "engine_kwargs.vllm.worker_extension_cls": "verl_engine.WorkerExtension",
    }
    roles = {"model": model, "actor": actor, "rollout": rollout}
    return {f"actor_rollout_ref.{role}.{key}": value for role in roles for key, value in roles[role].items()} | {
        "algorithm.adv_estimator": "grpo",
        "data.train_files": prompts,
        "data.val_files": prompts,  # required, though never used
        "data.train_batch_size": work["prompts"],
        "data.max_prompt_length": prompt_length,
        "data.max_response_length": work["max_new_tokens"],
        "data.shuffle": False,
        "data.filter_overlong_prompts": False,
        "data.dataloader_num_workers": 0,
        "reward.reward_manager.source": "importlib",
        "reward.reward_manager.module.path": str(HERE / "verl_reward.py"),
        "reward.reward_manager.name": "LengthParity",
        # With eight of each, verl's processes outnumber 16 cores.
        "reward.num_workers": 2,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 2,
        "transfer_queue.enable": True,
        "trainer.n_gpus_per_node": 1,
        "trainer.total_training_steps": work["steps"],
        "trainer.val_before_train": False,
        "trainer.resume_mode": "disable",
        "trainer.logger": ["console"],
    }


def write_prompts(work, path):
    questions = [json.loads(line)["question"] for line in Path(work["data"]).read_text().split("\n") if line]
    rows = (
        {"prompt": [{"role": "user", "content": text}], "data_source": "bench", "extra_info": {"index": index}}
        for index, text in enumerate(questions[: work["prompts"] * work["steps"]])
    )
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def step_metrics(seconds, tags, samples):
    """From verl's own timers, and its tag on each sample. Putting the engine to sleep counts as generation."""
    lengths = [tag["response_len"] for tag in tags if not tag.get("is_padding")]
    if len(lengths) != samples:  # verl pads the batch in place of failed requests, and goes on
        raise RuntimeError(f"verl trained on {len(lengths)} samples, not {samples}")
    train = seconds["old_log_prob"] + seconds["adv"] + seconds["update_actor"]
    return {
        "time/sync": seconds["update_weights"],
        "time/generate": seconds["step"] - seconds["update_weights"] - train,  # its timer starts after the requests
        "time/train": train,
        "time/step": seconds["step"],
        "train/completion_tokens": sum(lengths),
        "verl/old_log_prob_seconds": seconds["old_log_prob"],  # a part of time/train
    }


class MemoryWatch(threading.Thread):
    """The card's peak, by polling, since other processes use it."""

    peak_gib = 0

    def run(self):
        import torch

        while torch.cuda.is_available():
            self.peak_gib = max(self.peak_gib, torch.cuda.device_memory_used(0) / 2**30)
            time.sleep(0.25)


def progress(message):
    print(f"[{time.monotonic() - STARTED:.0f} s] {message}", flush=True)


def start_ray():
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE)]))
    os.environ.update(ENVIRONMENT | dict(os.environ) | LOCAL_ONLY | {"PYTHONPATH": search_path})
    import ray
    from ray._private.node import Node

    # Even with no dashboard and no usage statistics, this server asks the clouds' metadata addresses where it runs.
    Node.start_api_server = lambda *_, **__: None
    # Ray only counts these CPUs, and verl waits forever if there are too few. It starts a worker ahead for each.
    ray.init(address="local", num_cpus=16, include_dashboard=False, object_store_memory=2**31)


def compose_config(work):
    from hydra import compose, initialize_config_module
    from omegaconf import OmegaConf
    from verl.trainer.ppo.utils import need_critic, need_reference_policy
    from verl.utils.config import validate_config

    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer")
    for key, value in (settings(work, bool(importlib.util.find_spec("flash_attn"))) | work["verl_settings"]).items():
        # Only these two take new keys, so that a misspelt setting fails.
        OmegaConf.update(config, key, value, force_add=".engine_kwargs." in key or ".override_config." in key)
    validate_config(config, use_reference_policy=need_reference_policy(config), use_critic=need_critic(config))
    OmegaConf.resolve(config)
    return config


def train(work, config):
    """What verl's TaskRunnerV1 does, but in this process."""
    import transfer_queue
    from verl.trainer.ppo.v1 import AgentLoopManagerTQ
    from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync

    memory = MemoryWatch(daemon=True)

    class Trainer(PPOTrainerSync):
        def _compute_metrics(self, batch, metrics, seconds, global_steps, **rest):
            super()._compute_metrics(batch, metrics, seconds, global_steps, **rest)
            step = {"step": global_steps, **step_metrics(seconds, batch.tags, work["prompts"] * work["group"])}
            step |= {"memory/peak_gib": memory.peak_gib, "verl/grad_norm": float(metrics["actor/grad_norm"])}
            progress(step)
            with Path(work["folder"], "metrics.jsonl").open("a") as file:
                print(json.dumps(step), file=file)

    transfer_queue.init(config.transfer_queue)
    trainer = Trainer(config)
    trainer.replay_buffer.poll_interval = 0.1  # verl has no setting for it, and would idle for up to 2 s a step
    progress("Starting the policy and the engine")
    trainer.init()
    agents = AgentLoopManagerTQ.create(
        config=config,
        llm_client=trainer.get_llm_client(),
        teacher_client=trainer.get_teacher_client(),
        reward_loop_worker_handles=trainer.get_reward_handles(),
    )
    progress("Training")
    memory.start()
    trainer.fit(agents)


def main(work):
    start_ray()
    progress("Ray is up")
    write_prompts(work, Path(work["folder"], "prompts.jsonl"))
    train(work, compose_config(work))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
