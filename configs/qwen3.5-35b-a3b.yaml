# Qwen3.5-35B-A3B on competition mathematics. Each engine spreads the experts over its four GPUs.
# Hardware: 2 nodes of 8 x 80 GB
# Check it: launch/run.sh --config configs/qwen3.5-35b-a3b.yaml --dry-run --ranks 16 --gpu-gib 80
# Status: not run. It passes the dry run, and a tiny model of this architecture is tested.
# With the installed package, train-grpo takes the place of launch/run.sh.
defaults: base/math.yaml
output_dir: runs/qwen3.5-35b-a3b
model:
  name: Qwen/Qwen3.5-35B-A3B
generation:
  max_new_tokens: 16384
rewards: [{name: math, kwargs: {after_think: true}}]
vllm:
  tensor_parallel_size: 4
  expert_parallel_size: 4
