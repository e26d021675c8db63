"""verl's extension of vLLM's worker. The worker runs in a process of its own, and imports this by name."""

from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension
from vllm.model_executor.warmup import kernel_warmup

WorkerExtension = vLLMColocateWorkerExtension
kernel_warmup._warmup_ll_bf16_router_gemm = lambda: None  # a minute of start-up, for kernels of other models
