# Shared settings of the recipes for competition mathematics: DeepScaleR's problems, validated on AIME 2024.
data:
  train: {path: agentica-org/DeepScaleR-Preview-Dataset, split: train}
  validation:
    aime: {path: HuggingFaceH4/aime_2024, split: train, samples: 16}
  prompt_key: problem
  prompt_template: '{prompt} Think step by step, and put the final answer in \boxed{}.'
  max_prompt_tokens: 1024
  drop_invalid_rows: true
rewards: [math]
grpo:
  num_prompts_per_step: 128
  num_generations_per_prompt: 8
  max_num_steps: 500
  val_period: 20
optimizer:
  lr: 1.0e-6
  warmup_steps: 10
logger:
  max_samples: 128
checkpoint:
  save_period: 20
  keep_top_k: 1
checks:  # health checks only: these recipes have not been run, so there is no score to expect
  - median(train/token_mult_prob_error) < 1.1
  - median(train/grad_norm) > 0  # also fails if any step's norm is not finite
  - mean(train/reward) > 0
