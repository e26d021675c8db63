# GSPO (Zheng et al., 2025): one importance ratio per sample, the geometric mean over its tokens, tightly clipped.
# The ratio is 1 in a rollout's first update. The paper makes four updates per rollout: see grpo.train_global_batch_size.
loss:
  normalization: sequence
  sequence_level_importance_ratios: true
  ratio_clip_min: 3.0e-4
  ratio_clip_max: 4.0e-4
  reference_policy_kl_penalty: 0.0
grpo:
  normalize_rewards: group
