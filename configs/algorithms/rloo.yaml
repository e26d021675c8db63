# RLOO (Ahmadian et al., 2024): REINFORCE on whole samples. The baseline is the mean reward of the group's other samples.
# Clipping has an effect only if a rollout makes several updates.
loss:
  normalization: sequence
  sequence_level_importance_ratios: product
  ratio_clip_min: 0.2
  ratio_clip_max: 0.2
  reference_policy_kl_penalty: 0.0
grpo:
  use_leave_one_out_baseline: true
  normalize_rewards: none
