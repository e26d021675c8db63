# DeepScaleR, stage 3 of 3: 24,576 tokens. It continues stage 2's latest checkpoint.
# Hardware: one node of 8 x 80 GB
# Check it: launch/run.sh --config configs/deepscaler-1.5b-24k.yaml --dry-run --ranks 8 --gpu-gib 80
# Status: not run. It passes the dry run.
# With the installed package, train-grpo takes the place of launch/run.sh.
defaults: deepscaler-1.5b-8k.yaml
output_dir: runs/deepscaler-1.5b-24k
grpo:
  max_num_steps: 1760  # counts all stages
generation:
  max_new_tokens: 24576
checkpoint:
  resume_from: runs/deepscaler-1.5b-16k
