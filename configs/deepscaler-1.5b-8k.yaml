# DeepScaleR, stage 1 of 3: completions of up to 8,192 tokens.
# Hardware: one node of 8 x 80 GB
# Check it: launch/run.sh --config configs/deepscaler-1.5b-8k.yaml --dry-run --ranks 8 --gpu-gib 80
# Status: not run. It passes the dry run.
# With the installed package, train-grpo takes the place of launch/run.sh.
defaults: base/math.yaml
output_dir: runs/deepscaler-1.5b-8k
model:
  name: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
data:
  validation:
    aime: {top_p: 0.95, max_new_tokens: 32768}
rewards: [{name: math, kwargs: {after_think: true}}]
grpo:
  max_num_steps: 1040
generation:
  temperature: 0.6
  max_new_tokens: 8192
vllm:
  use_inductor: false  # compiled kernels add logprob error in the engine, most at long positions
