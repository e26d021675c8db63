"""Train with TRL on the benchmark's workload, and write metrics.jsonl under this trainer's names.

compare.py starts it under torchrun, with the workload as JSON.
"""

import functools
import json
import sys
import time
from collections import Counter
from pathlib import Path

import PIL.Image
import pyarrow
import torch
from datasets import Dataset, Image
from peft import LoraConfig
from transformers import AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation
from workload import LEARNING_RATE, alternating, length_parity, lora_settings

GPU = torch.cuda.is_available()
WARM_UP_TOKENS = 128


class Recorder(TrainerCallback):
    def __init__(self, path, score):
        self.path, self.score, self.step = path, score, Counter()

    def now(self):
        if GPU:
            torch.cuda.synchronize()
            free, total = torch.cuda.mem_get_info()
            self.step["memory/peak_gib"] = max(self.step["memory/peak_gib"], (total - free) / 2**30)
        return time.perf_counter()

    def timing(self, phase, function):
        @functools.wraps(function)
        def timed(*args, **kwargs):
            start = self.now()
            result = function(*args, **kwargs)
            self.step[f"time/{phase}"] += self.now() - start
            return result

        return timed

    def reward(self, completion_ids, **_):
        self.step["train/completion_tokens"] += sum(map(len, completion_ids))
        return self.score(completion_ids)

    def on_step_begin(self, *_, **__):
        self.step.clear()
        self.start = self.now()

    def on_step_end(self, _, state, *__, **___):
        step = self.step
        step["time/step"] = self.now() - self.start
        step["time/train"] = step["time/step"] - step["time/sync"] - step["time/generate"]
        with self.path.open("a") as file:
            print(json.dumps({"step": state.global_step, **step}), file=file)


def configure_vllm(arguments):
    """TRL has no setting for vLLM's arguments."""
    from vllm import _custom_ops
    from vllm.model_executor.warmup import kernel_warmup

    vllm_generation.LLM = functools.partial(vllm_generation.LLM, **arguments)
    kernel_warmup._warmup_ll_bf16_router_gemm = lambda: None  # a minute of start-up, for kernels of other models
    _custom_ops._supports_onednn = False  # in a trial on the CPU, it would pack the weights, and TRL's sync would fail


def shorten_first_rollout(engine):
    """The first step compiles and is not counted. At full length it would take as long as a step that is."""
    generate, longest = engine.generate, engine.max_completion_length
    engine.max_completion_length = min(longest, WARM_UP_TOKENS)

    def generate_and_lengthen(*args, **kwargs):
        result = generate(*args, **kwargs)
        engine.max_completion_length = longest
        return result

    engine.generate = generate_and_lengthen


def read_rows(work):
    path, has_images = Path(work["data"]), work["images"] is not None
    rows = [json.loads(line) for line in path.read_text().split("\n") if line]
    columns = {"prompt": [[{"role": "user", "content": row["prompt" if has_images else "question"]}] for row in rows]}
    if has_images:
        columns["image"] = [{"bytes": (path.parent / row["image"]).read_bytes(), "path": ""} for row in rows]
    # With a fingerprint of its own, since datasets cannot hash a table if pyarrow is outside site-packages.
    dataset = Dataset(pyarrow.table(columns), fingerprint="bench")
    return dataset.cast_column("image", Image(), new_fingerprint="images") if has_images else dataset


def count_an_unsplit_image(processor_class):
    """transformers says that SmolVLM makes no tile of an image that it does not split, and vLLM then drops it."""
    count = processor_class.get_number_of_image_patches

    def at_least_one(*arguments):
        tiles, *grid = count(*arguments)
        return max(tiles, 1), *grid

    processor_class.get_number_of_image_patches = at_least_one


def expand_images_once(llm, processor):
    """TRL sends vLLM the tokens that the processor made of an image, and vLLM would expand the first of them again."""
    generate, image_token = llm.generate, processor.tokenizer.convert_tokens_to_ids(processor.image_token)

    @functools.cache
    def expansion(size):
        blank = PIL.Image.new("RGB", size)
        return processor(text=[processor.image_token], images=[[blank]], add_special_tokens=False)["input_ids"][0]

    def with_one_placeholder(prompt):
        ids, expanded = prompt["prompt_token_ids"], expansion(prompt["multi_modal_data"]["image"].size)
        start = ids.index(image_token) - expanded.index(image_token)
        return prompt | {"prompt_token_ids": [*ids[:start], image_token, *ids[start + len(expanded) :]]}

    llm.generate = lambda prompts, **options: generate(list(map(with_one_placeholder, prompts)), **options)


def freeze_the_tower(model):
    """As this trainer does by default."""
    trained = {*model.get_decoder().parameters(), *model.lm_head.parameters()}
    for parameter in model.parameters():
        parameter.requires_grad_(parameter in trained)


def main(work):
    has_images = work["images"] is not None
    processor = AutoProcessor.from_pretrained(work["model"], **work["images"]) if has_images else None
    if has_images and not getattr(processor.image_processor, "do_image_splitting", True):
        count_an_unsplit_image(type(processor.image_processor))
    configure_vllm(work["trl_vllm"] | ({"mm_processor_kwargs": work["images"]} if has_images else {}))
    rollout = work["prompts"] * work["group"]
    keep_gathered = ("param_persistence_threshold", "max_live_parameters", "max_reuse_distance")
    deepspeed = {
        "zero_optimization": {"stage": 3} | {f"stage3_{limit}": 10**10 for limit in keep_gathered},
        "bf16": {"enabled": GPU},
    } | dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto")
    settings = {
        "output_dir": work["folder"],
        "max_steps": work["steps"],
        "num_generations": work["group"],
        "max_completion_length": work["max_new_tokens"],
        "learning_rate": LEARNING_RATE,
        "shuffle_dataset": False,
        "report_to": "none",
        "save_strategy": "no",
        # The fastest settings known on an 80 GB card. Without checkpointing, even 8 samples at once run out of memory.
        "per_device_train_batch_size": work["trl_micro_batch"],
        "gradient_accumulation_steps": rollout // work["trl_micro_batch"],
        "gradient_checkpointing": True,
        "use_liger_kernel": GPU,
        "bf16": GPU,
        "model_init_kwargs": {"dtype": "bfloat16" if GPU else "float32"},
        "deepspeed": deepspeed,
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_gpu_memory_utilization": 0.3,
        "vllm_max_model_length": work["max_new_tokens"] + max(1024, (work["prompt_tokens"] or 0) + 64),
    }
    recorder = Recorder(Path(work["folder"], "metrics.jsonl"), alternating if has_images else length_parity)
    trainer = GRPOTrainer(
        work["model"],
        reward_funcs=recorder.reward,
        args=GRPOConfig(**settings | work["trl_settings"]),
        train_dataset=read_rows(work),
        processing_class=processor,
        callbacks=[recorder],
        peft_config=work["lora_rank"] and LoraConfig(task_type="CAUSAL_LM", **lora_settings(work["lora_rank"])),
    )
    engine = trainer.vllm_generation
    if has_images:
        freeze_the_tower(trainer.model)
        expand_images_once(engine.llm, processor)
    if work["steps"] > 1:
        shorten_first_rollout(engine)
    engine.sync_weights = recorder.timing("sync", engine.sync_weights)
    engine.generate = recorder.timing("generate", engine.generate)
    trainer.train()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
