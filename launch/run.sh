#!/usr/bin/env bash
# Train on this node: launch/run.sh [--config FILE] [key.path=value ...]
# With no arguments, run the demo. NPROC sets the number of ranks; the default is one for each GPU.
# docs/launching.md covers several nodes, stopping and restarts.
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
"$root/launch/setup.sh" </dev/null
export PATH="$root/.venv/bin:$PATH"

if [[ "${NNODES:-1}" == 1 ]]; then # one node needs no outside address
  export VLLM_HOST_IP="${VLLM_HOST_IP:-127.0.0.1}" GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-lo}"
  if (($# == 0)); then
    mkdir -p runs
    folder="$(mktemp -d "runs/demo-$(date +%Y%m%d-%H%M%S)-XXX")"
    python "$root/configs/tasks/demo.py" "$folder/data"
    set -- --config "$root/configs/demo.yaml" "output_dir=$folder" \
      "data.train=$folder/data/train.jsonl" "data.validation.demo.path=$folder/data/validation.jsonl"
  fi
fi

for argument; do
  case "$argument" in -h | --help | --dry-run) exec python "$root/train_grpo.py" "$@" ;; esac
done

if [[ -z "${NPROC:-}" ]]; then
  if [[ -v CUDA_VISIBLE_DEVICES ]]; then
    gpus="$(tr ',' '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c . || true)"
  else
    gpus="$(nvidia-smi -L 2>/dev/null | grep -c '^GPU' || true)"
  fi
  export NPROC=$((gpus > 0 ? gpus : 1))
fi
exec python "$root/launch/supervise.py" "$@"
