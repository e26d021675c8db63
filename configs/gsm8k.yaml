# SmolLM2-360M-Instruct on GSM8K, in minutes on one GPU. docs/results.md has its curve.
# For local files: data.train.path=train.jsonl data.validation.gsm8k.path=test.jsonl
output_dir: runs/gsm8k
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: {path: openai/gsm8k, subset: main, split: train, map: "tasks/gsm8k.py:at_most_three_steps"}
  validation:
    gsm8k: {path: openai/gsm8k, subset: main, split: test, temperature: 0}
  prompt_key: question
rewards: [math]
grpo:
  num_prompts_per_step: 64
  num_generations_per_prompt: 16
  max_num_steps: 60
  val_period: 15
generation:
  temperature: 0.8
  max_new_tokens: 256
optimizer:
  lr: 3.0e-5  # suits SmolLM2; start other models near 1e-6
  warmup_steps: 3
  decay: linear
checks:
  - median(train/token_mult_prob_error) < 1.03  # measured: 1.012
  - max(train/token_mult_prob_error) < 1.1  # measured: 1.021
  - val/reward[-1] > 0.125  # measured: 0.166, with a standard error of 0.01
  - val/reward[-1] > val/reward[0] + 0.03  # measured: from 0.091
  - val/gsm8k/truncation_rate[-1] < 0.1  # measured: from 0.20 to 0.01
