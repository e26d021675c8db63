# CISPO as in MiniMax-M1 (2025): the importance ratio, clipped only from above, weights each token's logprob.
# The paper also takes DAPO's dynamic sampling and length penalty. For those: --preset dapo --preset cispo
loss:
  normalization: token
  use_cispo: true
  ratio_clip_min: 1.0
  ratio_clip_max: 4.0  # a weight of at most 5
  reference_policy_kl_penalty: 0.0
grpo:
  normalize_rewards: group
