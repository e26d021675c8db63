# SmolLM2-360M-Instruct on GSM8K, in minutes on one GPU. docs/results.md has its curve.
# For local files: data.train=train.jsonl data.validation.gsm8k.path=test.jsonl
output_dir: runs/gsm8k
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: {path: openai/gsm8k, subset: main, split: train}
  validation:
    gsm8k: {path: openai/gsm8k, subset: main, split: test, temperature: 0}
  prompt_key: question
rewards: [math]
grpo:
  num_prompts_per_step: 64
  num_generations_per_prompt: 16
  max_num_steps: 50
  val_period: 10
generation:
  temperature: 0.8
  max_new_tokens: 256
optimizer:
  lr: 5.0e-5
  warmup_steps: 3
  decay: linear
