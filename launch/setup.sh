#!/usr/bin/env bash
# Create .venv in the checkout, for this machine's GPU or CPU. Does nothing if it is up to date.
# PYTHON names the interpreter to build it from (3.11 to 3.13).
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

inputs=(--requirement requirements.txt --requirement launch/requirements.txt --requirement tests/requirements.txt)
if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then
  device=GPU
else
  device=CPU
  inputs+=(--requirement launch/cpu-requirements.txt --override launch/cpu-overrides.txt)
fi
stamp="$device $(cat requirements.txt tests/requirements.txt launch/*.txt | sha256sum)"

exec 9<launch/setup.sh
flock 9 # two first runs at once would install over each other
[[ "$(cat .venv/setup-stamp 2>/dev/null)" == "$stamp" ]] && exit 0
if [[ -f .venv/device && "$(<.venv/device)" != "$device" ]]; then # vLLM's two builds cannot share an environment
  echo "$PWD/.venv was made for a $(<.venv/device), but this machine needs one for a $device." >&2
  echo "Check nvidia-smi. If that is right and no job uses .venv, remove it." >&2
  exit 1
fi

echo "Setting up .venv for a $device. This downloads a few GB, once." >&2
if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
  python="${PYTHON:-$(command -v python3.12 python3.11 python3.13 python3 | while read -r candidate; do
    "$candidate" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null && echo "$candidate"
  done | sed -n 1p || true)}"
  if [[ -z "$python" ]]; then
    echo "Python 3.11 to 3.13 is needed. Install one, or name it in PYTHON." >&2
    exit 1
  fi
  "$python" -m venv .venv
fi
echo "$device" >.venv/device
.venv/bin/python -m pip install --quiet --disable-pip-version-check uv
.venv/bin/uv pip install --quiet --python .venv/bin/python --compile-bytecode "${inputs[@]}"
echo "$stamp" >.venv/setup-stamp
