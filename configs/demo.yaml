# SmolLM2-135M-Instruct learns to give a sum within eight tokens. Small enough for two CPU cores.
# launch/run.sh and `train-grpo launch` run it when they get no arguments.
# To run it with --config, first write its data: python configs/tasks/demo.py runs/demo/data
output_dir: runs/demo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: runs/demo/data/train.jsonl
  validation:
    demo: {path: runs/demo/data/validation.jsonl, samples: 4}
  system_prompt: Be brief.
rewards: [math]
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 8
  val_period: 0
generation:
  max_new_tokens: 8
optimizer:
  lr: 3.0e-5
checks:
  - median(train/token_mult_prob_error) < 1.05  # measured: 1.0000 in float32; the margin is for a GPU's bfloat16
  - val/reward[-1] > 0.5  # measured: 0.84, on only 16 sums
  - val/reward[-1] > val/reward[0] + 0.3  # measured: from 0.17
