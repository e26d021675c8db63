seed: 0
output_dir: run
model:
  name: model
  dtype: auto
  activation_checkpointing: auto
  offload: auto
  compile: true
  trust_remote_code: false
  lora: null
data:
  train:
    path: questions.jsonl
    subset: null
    split: train
    limit: null
  validation: {}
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
- name: reward.py:parity
  label: null
  weight: 1.0
  kwargs: {}
  timeout: 300.0
  concurrency: 8
  main_thread: auto
  on_error: stop
  max_failure_rate: 0.25
  pass_threshold: 1.0
grpo:
  num_prompts_per_step: 2
  num_generations_per_prompt: 6
  max_num_steps: 2
  val_period: 10
  val_at_start: true
  val_at_end: true
  train_global_batch_size: null
  num_epochs: 1
generation:
  temperature: 1.0
  top_p: 1.0
  top_k: null
  max_new_tokens: 12
loss:
  reference_policy_kl_penalty: 0.0
  force_on_policy_ratio: false
  use_importance_sampling_correction: true
  truncated_importance_sampling_ratio: 2.0
  ratio_clip_min: 0.2
  ratio_clip_max: 0.2
optimizer:
  lr: 0.001
  betas:
  - 0.9
  - 0.999
  eps: 0.0001
  weight_decay: 0.0
  max_grad_norm: 1.0
  warmup_steps: 0
  decay: constant
  min_lr_ratio: 0.1
  offload: auto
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
deepspeed: {}
guard:
  max_token_mult_prob_error: 1.25
  hang_timeout: auto
checkpoint:
  save_period: 50
  keep_last: 2
  keep_every: null
  keep_top_k: 0
  metric_name: val/reward
  higher_is_better: true
  resume_from: null
  time_limit: null
logger:
  max_samples: null
  verbose: false
