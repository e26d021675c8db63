"""One rank of a job that scores three groups at once: service_rank.py RANK STORE_PORT URL."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch.distributed as dist

import train_grpo

rank, port, url = sys.argv[1:]
sandbox = train_grpo.import_file(str(Path(__file__).parents[2] / "configs/tasks/sandbox.py"))
dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", int(port)), rank=int(rank), world_size=2)
completions = [f"```python\nrank = {rank}\n```"] * 12
with ThreadPoolExecutor(3) as pool:
    calls = [pool.submit(sandbox.passes_tests, completions, ["pass"] * 12, url) for _ in range(3)]
dist.barrier()
dist.destroy_process_group()
print(sum(sum(call.result()) for call in calls))
