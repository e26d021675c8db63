#!/usr/bin/env bash
# Create .venv in the checkout from launch/locks/, for this machine's GPU or CPU. Does nothing if it is up to date.
# PYTHON names the interpreter to build it from (3.11 to 3.13). SKIP_SETUP_CHECKS=1 skips the checks of the machine.
# TRAIN_GRPO_STACK=newest creates .venv-newest instead, with the newest vLLM.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source launch/stack.sh

find_python() {
  local candidate candidates=(python3.12 python3.11 python3.13 python3)
  if "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    candidates=("$venv/bin/python")
  elif [[ -n "${PYTHON:-}" ]]; then
    candidates=("$PYTHON")
  fi
  for candidate in "${candidates[@]}"; do
    if "$candidate" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
}

device=CPU
smi_failure=""
if command -v nvidia-smi >/dev/null; then
  listing="$(nvidia-smi -L 2>&1 || true)"
  if grep -q '^GPU' <<<"$listing"; then
    device=GPU
  else
    smi_failure="nvidia-smi is installed, but lists no GPU: ${listing%%$'\n'*}"
  fi
fi
lock="$locks${device,,}.txt"
stamp="$device $(cat "$lock" launch/locks/uv.txt | sha256sum)"

exec 9<launch/setup.sh
flock 9 # two first runs at once would install over each other
[[ "$(cat "$venv/setup-stamp" 2>/dev/null)" == "$stamp" ]] && exit 0
if [[ -f "$venv/device" && "$(<"$venv/device")" != "$device" ]]; then # vLLM's two builds cannot share an environment
  echo "$PWD/$venv was made for a $(<"$venv/device"), but this machine needs one for a $device." >&2
  [[ -z "$smi_failure" ]] || echo "$smi_failure" >&2
  echo "Check nvidia-smi. If that is right and no job uses $venv, remove it." >&2
  exit 1
fi

python="$(find_python)"
problems=()
if [[ -z "${SKIP_SETUP_CHECKS:-}" ]]; then
  lacking="$(launch/prerequisites.sh "$device" "$python")"
  [[ -z "$lacking" ]] || mapfile -t problems <<<"$lacking"
  if [[ -n "$smi_failure" && ! -f "$venv/device" ]]; then # an existing environment has settled on the CPU
    problems+=("$smi_failure"$'\n'"  Repair the driver (a reboot often does), or skip the checks to install for the CPU.")
  fi
fi
if [[ -z "$python" ]]; then
  problems+=("Python 3.11 to 3.13 is needed${PYTHON:+, and PYTHON is $PYTHON}. Install one, or name it in PYTHON.")
fi
if ((${#problems[@]})); then
  echo "This machine is not ready, so nothing was downloaded:" >&2
  printf -- '- %s\n' "${problems[@]}" >&2
  [[ -z "$python" ]] || echo "To skip these checks, set SKIP_SETUP_CHECKS=1." >&2
  exit 1
fi

[[ -z "$smi_failure" ]] || echo "$smi_failure" >&2
echo "Setting up $venv for a $device. This downloads a few GB, once." >&2
[[ "$python" == "$venv/bin/python" ]] || "$python" -m venv "$venv"
echo "$device" >"$venv/device"
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check --requirement launch/locks/uv.txt
# Not uv pip sync, which would remove what the user has added for their rewards.
"$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --compile-bytecode --no-deps --requirement "$lock"
echo "$stamp" >"$venv/setup-stamp"
