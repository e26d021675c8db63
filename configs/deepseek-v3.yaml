# DeepSeek-V3 (671B) on competition mathematics.
# Hardware: 32 nodes of 8 x 141 GB (H200)
# Check it: launch/run.sh --config configs/deepseek-v3.yaml --dry-run --ranks 256 --gpu-gib 140
# Status: not run. It passes the dry run, and a tiny model of this architecture is tested.
# The published weights are FP8. They are dequantised as they load, and final/ is in bfloat16.
# With the installed package, train-grpo takes the place of launch/run.sh.
defaults: base/math.yaml
output_dir: runs/deepseek-v3
model:
  name: deepseek-ai/DeepSeek-V3
generation:
  max_new_tokens: 4096
vllm:
  tensor_parallel_size: 8
  expert_parallel_size: 256  # all ranks, so each GPU holds one expert of each layer
deepspeed:
  communication_data_type: bf16  # in float32, reducing one layer's experts takes 56 GiB on every GPU
