"""Print plain vLLM's greedy reply to a prompt: `serve_model.py MODEL PROMPT [ARGUMENTS_IN_JSON]`."""

import json
import os
import sys

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", TORCHDYNAMO_DISABLE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")

import torch
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    model, prompt, more = [*sys.argv[1:], "{}"][:3]
    if torch.cuda.is_available():  # a minute of compiling, for kernels of other models
        from vllm.model_executor.warmup import kernel_warmup

        kernel_warmup._warmup_ll_bf16_router_gemm = lambda *_: None
    llm = LLM(model, enforce_eager=True, kv_cache_memory_bytes=1 << 26, gpu_memory_utilization=0.01, **json.loads(more))
    (reply,) = llm.chat([{"role": "user", "content": prompt}], SamplingParams(temperature=0, max_tokens=24))
    print("ids", list(reply.outputs[0].token_ids))
