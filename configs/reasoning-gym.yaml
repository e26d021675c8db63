# Short sums from reasoning-gym, graded by its own scorer. docs/bridges.md describes the other tasks.
# First install it: launch/bridges.sh reasoning-gym
output_dir: runs/reasoning-gym
model:
  name: Qwen/Qwen2.5-0.5B-Instruct
data:
  train:
    path: "tasks/reasoning_gym_tasks.py:make_row"
    kwargs: &task {task: chain_sum, max_terms: 3, max_digits: 2}
  validation:
    sums: {path: "tasks/reasoning_gym_tasks.py:make_row", kwargs: *task, limit: 64, samples: 2}
rewards: ["tasks/reasoning_gym_tasks.py:score"]
grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 30
  val_period: 10
generation:
  max_new_tokens: 192
optimizer:
  lr: 5.0e-6
checks:
  - median(train/token_mult_prob_error) < 1.05
