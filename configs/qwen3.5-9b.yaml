# Qwen3.5-9B on competition mathematics. Only its language model is trained.
# Hardware: one node of 8 x 80 GB
# Check it: launch/run.sh --config configs/qwen3.5-9b.yaml --dry-run --ranks 8 --gpu-gib 80
# Status: not run. It passes the dry run, and a tiny model of this architecture is tested.
# With the installed package, train-grpo takes the place of launch/run.sh.
defaults: base/math.yaml
output_dir: runs/qwen3.5-9b
model:
  name: Qwen/Qwen3.5-9B
generation:
  max_new_tokens: 16384
rewards: [{name: math, kwargs: {after_think: true}}]
