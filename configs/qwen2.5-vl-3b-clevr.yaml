# Qwen2.5-VL-3B answers CLEVR's questions about rendered scenes, with its vision tower frozen.
# CLEVR-CoGenT is by Johnson et al., 2017 (CC BY 4.0). Its images are written to output_dir/images/ at the first start.
# Hardware: one node of 8 x 80 GB
# Check it: launch/run.sh --config configs/qwen2.5-vl-3b-clevr.yaml --dry-run --ranks 8 --gpu-gib 80
# Status: not run. It passes the dry run, on a model of this shape and on rows with these columns.
# With the installed package, train-grpo takes the place of launch/run.sh.
output_dir: runs/qwen2.5-vl-3b-clevr
model:
  name: Qwen/Qwen2.5-VL-3B-Instruct
data:
  train: {path: MMInstruction/Clevr_CoGenT_TrainA_70K_Complex, split: train}
  validation:
    clevr: {path: MMInstruction/Clevr_CoGenT_ValA, split: train, limit: 1000, temperature: 0}
  map: "tasks/clevr.py:plain_answer"
  prompt_key: problem
  prompt_template: "{prompt} Think step by step, and put the final word or number between <answer> and </answer>."
rewards: [exact_match]
grpo:
  num_prompts_per_step: 64
  num_generations_per_prompt: 16
  max_num_steps: 200
  val_period: 20
generation:
  max_new_tokens: 1024
optimizer:
  lr: 1.0e-6
  warmup_steps: 10
checkpoint:
  save_period: 20
checks:  # health checks only: this recipe has not been run, so there is no score to expect
  - median(train/token_mult_prob_error) < 1.1
  - median(train/grad_norm) > 0
  - mean(train/reward) > 0
