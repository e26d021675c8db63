# The guessing game on an OpenEnv server. docs/bridges.md says how to name another server.
# First install openenv: launch/bridges.sh openenv
# Then start the server: .venv-openenv/bin/python configs/tasks/openenv_guess_server.py 8000
output_dir: runs/openenv
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {path: "tasks/openenv_bridge.py:make_row", kwargs: &server {url: "http://127.0.0.1:8000"}}
  validation:
    games: {path: "tasks/openenv_bridge.py:make_row", kwargs: *server, limit: 64, samples: 2}
  system_prompt: Be brief.
environment:
  name: "tasks/openenv_bridge.py:Session"
  start: reset
  max_turns: 4
  max_turn_tokens: 8
  max_observation_tokens: 64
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
