#!/usr/bin/env bash
# Train on the hosts of a DeepSpeed hostfile: launch/hostfile.sh HOSTFILE [--config FILE] [key.path=value ...]
# No set-up here: a head without GPUs would build the wrong .venv in a shared checkout.
set -euo pipefail
exec python3 "$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)/hostfile.py" "$@"
