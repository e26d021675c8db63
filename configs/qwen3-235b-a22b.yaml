# Qwen3-235B-A22B on competition mathematics. Each node is an engine, with the experts spread over its GPUs.
# Hardware: 16 nodes of 8 x 141 GB (H200)
# Check it: launch/run.sh --config configs/qwen3-235b-a22b.yaml --dry-run --ranks 128 --gpu-gib 140
# Status: not run. It passes the dry run.
# With the installed package, train-grpo takes the place of launch/run.sh.
defaults: base/math.yaml
output_dir: runs/qwen3-235b-a22b
model:
  name: Qwen/Qwen3-235B-A22B
generation:
  max_new_tokens: 16384
rewards: [{name: math, kwargs: {after_think: true}}]
vllm:
  tensor_parallel_size: 8
  expert_parallel_size: 8
