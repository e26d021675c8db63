#!/usr/bin/env bash
# Write the files in launch/locks/ from the requirement files. A locked version stays if it still fits.
# Arguments go to uv pip compile: launch/lock.sh --upgrade-package numpy, or --upgrade for all.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[[ -x .venv/bin/uv ]] || TRAIN_GRPO_STACK=default launch/setup.sh

compile=(.venv/bin/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate)
inputs=(requirements.txt launch/requirements.txt tests/requirements.txt)
"${compile[@]}" "${inputs[@]}" --output-file launch/locks/gpu.txt "$@"
# The CPU lock is constrained to the GPU lock's versions, so that tests on a CPU cover both.
"${compile[@]}" "${inputs[@]}" launch/cpu-requirements.txt --override launch/cpu-overrides.txt \
  --excludes <(echo vllm) --constraint launch/locks/gpu.txt --output-file launch/locks/cpu.txt "$@"
# TRAIN_GRPO_STACK=newest. Its two locks have different releases of vLLM and PyTorch, so neither constrains the other.
"${compile[@]}" "${inputs[@]}" --override launch/newest-overrides.txt --output-file launch/locks/newest-gpu.txt "$@"
"${compile[@]}" "${inputs[@]}" launch/newest-cpu-requirements.txt --override launch/newest-cpu-overrides.txt \
  --excludes <(echo vllm) --output-file launch/locks/newest-cpu.txt "$@"
# These two need other versions of mcp and openai, so launch/bridges.sh gives each an environment of its own.
"${compile[@]}" <(echo openenv==0.10.0) --output-file launch/locks/openenv.txt "$@"
"${compile[@]}" <(echo verifiers==0.4.0) --output-file launch/locks/verifiers.txt "$@"
# This one joins .venv on request, since a dependency of it must be compiled. It pins an older tabulate.
"${compile[@]}" <(echo reasoning-gym==0.1.25) --constraint <(grep -v '^tabulate==' launch/locks/gpu.txt) \
  --output-file launch/locks/reasoning-gym.txt "$@"
