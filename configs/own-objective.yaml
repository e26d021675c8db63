# The demo's sums, with advantages and a loss from files of their own. Copy those files to begin yours.
output_dir: runs/own-objective
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: "tasks/demo.py:make_sum"
  validation: {path: "tasks/demo.py:make_sum", limit: 32, samples: 4}
  system_prompt: Be brief.
grpo:
  advantage_function: "objectives/ranks.py:advantages"
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  train_global_batch_size: 16  # two updates a step, so that the ratio is not always 1
  max_num_steps: 8
  val_period: 0
loss:
  function: {name: "objectives/sapo.py:loss", whole_sequences: false, skip_zero_advantages: true}
generation:
  max_new_tokens: 12
optimizer:
  lr: 2.0e-5
checks:
  - median(train/token_mult_prob_error) < 1.05
  - val/reward[-1] > val/reward[0] + 0.2
