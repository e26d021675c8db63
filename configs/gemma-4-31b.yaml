# Gemma 4 31B on competition mathematics, with its thinking turned on. Only its language model is trained.
# Hardware: 2 nodes of 8 x 80 GB
# Check it: launch/run.sh --config configs/gemma-4-31b.yaml --dry-run --ranks 16 --gpu-gib 80
# Status: not run. It passes the dry run, and a tiny model of this architecture is tested.
# With the installed package, train-grpo takes the place of launch/run.sh.
defaults: base/math.yaml
output_dir: runs/gemma-4-31b
model:
  name: google/gemma-4-31B-it
data:
  chat_template_kwargs: {enable_thinking: true}
generation:
  max_new_tokens: 8192
rewards: [{name: math, kwargs: {after_think: true}}]
vllm:
  tensor_parallel_size: 4
