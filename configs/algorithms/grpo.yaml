# GRPO as in DeepSeekMath (Shao et al., 2024): a mean over each sample's tokens, and a KL penalty.
loss:
  normalization: sequence
  ratio_clip_min: 0.2
  ratio_clip_max: 0.2
  reference_policy_kl_penalty: 0.04
  reference_policy_kl_type: k3
grpo:
  normalize_rewards: group
