# DeepScaleR, stage 2 of 3: 16,384 tokens. It continues stage 1's latest checkpoint.
# Hardware: one node of 8 x 80 GB
# Check it: launch/run.sh --config configs/deepscaler-1.5b-16k.yaml --dry-run --ranks 8 --gpu-gib 80
# Status: not run. It passes the dry run.
# With the installed package, train-grpo takes the place of launch/run.sh.
defaults: deepscaler-1.5b-8k.yaml
output_dir: runs/deepscaler-1.5b-16k
grpo:
  max_num_steps: 1520  # counts all stages
generation:
  max_new_tokens: 16384
checkpoint:
  resume_from: runs/deepscaler-1.5b-8k
