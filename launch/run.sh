#!/usr/bin/env bash
# Train on this node: launch/run.sh [--config FILE] [key.path=value ...]
# With no arguments, run the demo. NPROC sets the number of ranks; the default is one for each GPU.
# docs/launching.md covers several nodes, stopping and restarts.
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
"$root/launch/setup.sh" </dev/null
# shellcheck source=launch/stack.sh
source "$root/launch/stack.sh"
export PATH="$root/$venv/bin:$PATH"
exec python "$root/launch/start.py" "$@"
