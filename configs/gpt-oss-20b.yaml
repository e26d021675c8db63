# gpt-oss-20b on competition mathematics. Its MXFP4 experts are dequantised, and final/ is in bfloat16.
# Hardware: one node of 8 x 80 GB
# Check it: launch/run.sh --config configs/gpt-oss-20b.yaml --dry-run --ranks 8 --gpu-gib 80
# Status: not run. It passes the dry run, and a tiny model of this architecture is tested.
# With the installed package, train-grpo takes the place of launch/run.sh.
defaults: base/math.yaml
output_dir: runs/gpt-oss-20b
model:
  name: openai/gpt-oss-20b
data:
  chat_template_kwargs: {reasoning_effort: low}
generation:
  max_new_tokens: 8192
rewards: [{name: math, kwargs: {after_think: true}}]
vllm:
  tensor_parallel_size: 4
