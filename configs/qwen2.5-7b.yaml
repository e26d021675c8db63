# Qwen2.5-7B on competition mathematics, with an engine on each GPU.
# Hardware: one node of 8 x 80 GB
# Check it: launch/run.sh --config configs/qwen2.5-7b.yaml --dry-run --ranks 8 --gpu-gib 80
# Status: not run. It passes the dry run.
# With the installed package, train-grpo takes the place of launch/run.sh.
defaults: base/math.yaml
output_dir: runs/qwen2.5-7b
model:
  name: Qwen/Qwen2.5-7B-Instruct
generation:
  max_new_tokens: 4096
