# Dr. GRPO (Liu et al., 2025): divides neither by the group's standard deviation nor by the sample's length.
loss:
  normalization: constant
  ratio_clip_min: 0.2
  ratio_clip_max: 0.2
  reference_policy_kl_penalty: 0.0
grpo:
  normalize_rewards: none
