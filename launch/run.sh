#!/usr/bin/env bash
# Train on this node: launch/run.sh [--config FILE] [key.path=value ...]
# With no arguments, run the demo. NPROC sets the number of ranks; the default is one for each GPU.
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
"$root/launch/setup.sh"
export PATH="$root/.venv/bin:$PATH"

if (($# == 0)); then
  mkdir -p runs
  folder="$(mktemp -d "runs/demo-$(date +%Y%m%d-%H%M%S)-XXX")"
  python "$root/configs/tasks/demo.py" "$folder/data"
  set -- --config "$root/configs/demo.yaml" "output_dir=$folder" \
    "data.train=$folder/data/train.jsonl" "data.validation.demo.path=$folder/data/validation.jsonl"
fi

if [[ -z "${NPROC:-}" ]]; then
  if [[ -v CUDA_VISIBLE_DEVICES ]]; then
    NPROC="$(tr ',' '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c . || true)"
  else
    NPROC="$(nvidia-smi -L 2>/dev/null | grep -c '^GPU' || true)"
  fi
fi
# One node needs no outside address.
export VLLM_HOST_IP="${VLLM_HOST_IP:-127.0.0.1}" GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-lo}"
if ((NPROC <= 1)) || [[ " $* " == *" --help "* || " $* " == *" -h "* ]]; then
  exec python "$root/train_grpo.py" "$@"
fi
# Report a config error once and plainly, not from every rank inside torchrun's traceback.
PYTHONPATH="$root" python -P -c 'import sys, train_grpo
try:
    train_grpo.parse_arguments()
except train_grpo.ConfigError as error:
    train_grpo.end_with(error, sys.stderr)' "$@"
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}" # torchrun's default, without its banner
exec torchrun --nproc-per-node "$NPROC" --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
  -- "$root/train_grpo.py" "$@"
