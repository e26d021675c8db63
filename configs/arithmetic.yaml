# SmolLM2-135M-Instruct on the calculations inside GSM8K's solutions, in minutes on one GPU. Try it with any --preset.
# For a local file: data.train.path=train.jsonl data.validation.sums.path=train.jsonl
output_dir: runs/arithmetic
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {path: openai/gsm8k, subset: main, split: train, map: "tasks/gsm8k.py:calculation_for_training"}
  validation:
    sums: {path: openai/gsm8k, subset: main, split: train, map: "tasks/gsm8k.py:calculation_held_out", samples: 4}
  prompt_key: question
  drop_duplicates: true
rewards: [math]
grpo:
  num_prompts_per_step: 64
  num_generations_per_prompt: 8
  train_global_batch_size: 256
  max_num_steps: 40
  val_period: 10
generation:
  temperature: 0.6
  max_new_tokens: 96
optimizer:
  lr: 1.0e-5
  warmup_steps: 3
checks:
  - median(train/token_mult_prob_error) < 1.05
  - val/reward[40] > val/reward[0] + 0.15
