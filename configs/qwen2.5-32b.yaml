# Qwen2.5-32B on competition mathematics, with engines of four GPUs.
# Hardware: 4 nodes of 8 x 80 GB
# Check it: launch/run.sh --config configs/qwen2.5-32b.yaml --dry-run --ranks 32 --gpu-gib 80
# Status: not run. It passes the dry run.
# With the installed package, train-grpo takes the place of launch/run.sh.
defaults: base/math.yaml
output_dir: runs/qwen2.5-32b
model:
  name: Qwen/Qwen2.5-32B-Instruct
generation:
  max_new_tokens: 8192
vllm:
  tensor_parallel_size: 4
