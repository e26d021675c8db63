"""Draw from an adapter with plain vLLM: `serve_adapter.py MODEL ADAPTER OUTPUT.json`."""

import json
import os
import sys
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

if __name__ == "__main__":
    model, adapter, output = sys.argv[1:]
    llm = LLM(
        model, dtype="bfloat16", enable_lora=True, enforce_eager=True, generation_config="vllm",
        kv_cache_memory_bytes=1 << 26, gpu_memory_utilization=0.1, distributed_executor_backend="uni",
    )  # fmt: skip
    prompt, sampling = list(range(20, 40)), SamplingParams(max_tokens=48, ignore_eos=True, logprobs=0, seed=0)
    drawn = llm.generate({"prompt_token_ids": prompt}, sampling, lora_request=LoRARequest("a", 1, adapter))[0].outputs[
        0
    ]
    logprobs = [step[token].logprob for token, step in zip(drawn.token_ids, drawn.logprobs, strict=True)]
    Path(output).write_text(json.dumps({"prompt_ids": prompt, "completion_ids": drawn.token_ids, "logprobs": logprobs}))
