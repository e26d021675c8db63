# DAPO (Yu et al., 2025): a higher upper clip, a token-level mean loss, dynamic sampling and a soft length penalty.
loss:
  normalization: token
  ratio_clip_min: 0.2
  ratio_clip_max: 0.28
  reference_policy_kl_penalty: 0.0
grpo:
  normalize_rewards: group
  use_dynamic_sampling: true
  reward_shaping:
    overlong_buffer_length: 0.2  # the paper's 4,096 of 20,480 tokens
    overlong_buffer_penalty: 1.0
