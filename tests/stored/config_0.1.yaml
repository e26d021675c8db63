seed: 0
output_dir: runs/default
model:
  name: a/b
  dtype: auto
  activation_checkpointing: auto
  compile: true
  trust_remote_code: false
  lora: null
data:
  train:
    path: c/d
    subset: null
    split: train
    limit: null
  validation:
    aime:
      path: e/f
      subset: null
      split: train
      limit: null
      samples: 4
      temperature: null
      top_p: 1.0
      top_k: null
      max_new_tokens: null
  prompt_key: prompt
  answer_key: answer
  prompt_template: null
  system_prompt: null
  map: null
  use_chat_template: true
  chat_template_kwargs: {}
  max_prompt_tokens: null
  drop_invalid_rows: false
  drop_duplicates: false
  shuffle: true
rewards:
- name: math
  label: null
  weight: 1.0
  kwargs: {}
  timeout: 300.0
  concurrency: 8
  main_thread: auto
  on_error: stop
  max_failure_rate: 0.25
  pass_threshold: 1.0
- name: format
  label: null
  weight: 1.0
  kwargs:
    pattern: x
  timeout: 300.0
  concurrency: 8
  main_thread: auto
  on_error: stop
  max_failure_rate: 0.25
  pass_threshold: 1.0
grpo:
  num_prompts_per_step: 32
  num_generations_per_prompt: 16
  max_num_steps: 100
  val_period: 10
  val_at_start: true
  val_at_end: true
  train_global_batch_size: null
  num_epochs: 1
generation:
  temperature: 1.0
  top_p: 1.0
  top_k: null
  max_new_tokens: 1024
loss:
  reference_policy_kl_penalty: 0.01
  force_on_policy_ratio: false
  use_importance_sampling_correction: true
  truncated_importance_sampling_ratio: 2.0
  ratio_clip_min: 0.2
  ratio_clip_max: 0.2
optimizer:
  lr: 1.0e-06
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
  warmup_steps: 0
  decay: constant
  min_lr_ratio: 0.1
packing:
  tokens: auto
  share_prompts: true
vllm:
  tensor_parallel_size: 1
  pipeline_parallel_size: 1
  expert_parallel_size: 1
  use_inductor: true
  moe_backend: triton
  sleep: auto
  kv_cache_gib: auto
  kwargs: {}
deepspeed:
  steps_per_print: 5
guard:
  max_token_mult_prob_error: 1.25
checkpoint:
  save_period: null
  keep_last: 2
  resume_from: null
logger:
  max_samples: null
  verbose: false
