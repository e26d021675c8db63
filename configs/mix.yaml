# SmolLM2-135M-Instruct learns sums and a guessing game at once. Functions make the rows, so it needs no files.
output_dir: runs/mix
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train:
    games:
      path: "tasks/guess.py:make_game"
      weight: 3
      environment: &game {name: "tasks/guess.py:Game", max_turns: 4, max_turn_tokens: 8, synchronous: true}
    sums: {path: "tasks/demo.py:make_sum", weight: 1}
  validation:
    games: {path: "tasks/guess.py:make_game", limit: 64, samples: 2, environment: *game}
    sums: {path: "tasks/demo.py:make_sum", limit: 32, samples: 2, max_new_tokens: 16}
  system_prompt: Be brief.
rewards: [math]  # for the sums. A source with an environment of its own gets that one's reward.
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
  - val/sums/reward[-1] > val/sums/reward[0] + 0.1  # measured: from 0.11 to 0.52
  - val/games/reward[-1] > val/games/reward[0] + 0.1  # measured: from 0.12 to 0.46
