#!/usr/bin/env bash
# Run the tests. Arguments go to pytest: launch/test.sh -m "not slow" is the fast part, and -n 2 runs two files at once.
# TRAIN_GRPO_STACK=newest runs them on the newest vLLM.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source launch/stack.sh
launch/setup.sh
launch/bridges.sh || echo "Without those packages, tests/integration/test_bridges.py will fail." >&2
export PATH="$PWD/$venv/bin:$PATH"
exec python -m pytest "$@"
