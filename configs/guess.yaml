# SmolLM2-135M-Instruct learns to follow hints in a guessing game of four turns.
# First write its data: python configs/tasks/guess.py runs/guess/data
# Once installed:       python "$(train-grpo files)/configs/tasks/guess.py" runs/guess/data
output_dir: runs/guess
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: runs/guess/data/train.jsonl
  validation:
    games: {path: runs/guess/data/validation.jsonl, samples: 2}
  system_prompt: Be brief.
environment:
  name: "tasks/guess.py:Game"
  max_turns: 4
  max_turn_tokens: 8
grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 30
  val_period: 10
generation:
  max_new_tokens: 96
optimizer:
  lr: 2.0e-5
checks:
  - median(train/token_mult_prob_error) < 1.05
  - val/reward[-1] > val/reward[0] + 0.2  # measured: a gain of 0.36
