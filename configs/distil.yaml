# SmolLM2-135M-Instruct learns from SmolLM2-360M-Instruct on GSM8K's questions, with no reward, in minutes on one GPU.
# For local files: data.train.path=train.jsonl data.validation.gsm8k.path=test.jsonl
output_dir: runs/distil
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
distillation:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: {path: openai/gsm8k, subset: main, split: train}
  validation:
    gsm8k: {path: openai/gsm8k, subset: main, split: test, rewards: [math]}
  prompt_key: question
rewards: []
grpo:
  num_prompts_per_step: 256
  num_generations_per_prompt: 1
  max_num_steps: 60
  val_period: 20
generation:
  temperature: 0.8
  max_new_tokens: 256
optimizer:
  lr: 1.0e-4
  warmup_steps: 3
  decay: linear
checks:
  - median(train/token_mult_prob_error) < 1.05  # measured: 1.026
  - val/teacher_kl[-1] < val/teacher_kl[0] * 0.8  # measured: 0.747
