# The guessing game as a verifiers environment. docs/bridges.md says how to name another.
# First install verifiers: launch/bridges.sh verifiers
output_dir: runs/verifiers
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train:
    path: "tasks/verifiers_bridge.py:make_row"
    kwargs: &game
      python: .venv-verifiers/bin/python
      env: {taskset: {id: verifiers_guess}}
      select: {skip: 64, limit: 1024}
  validation:
    games: {path: "tasks/verifiers_bridge.py:make_row", kwargs: {<<: *game, select: {limit: 64}}, limit: 64, samples: 2}
environment:
  agent: "tasks/verifiers_bridge.py:play"
  max_turns: 4
  max_turn_tokens: 8
  context_tokens: 256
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
