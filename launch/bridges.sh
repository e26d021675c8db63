#!/usr/bin/env bash
# Create .venv-openenv and .venv-verifiers from launch/locks/, or only the one that is named: launch/bridges.sh openenv
# Does nothing if they are up to date. Packages that were added to them stay.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
declare -A modules=([openenv]=openenv.core.env_server [verifiers]=verifiers.v1)
(($#)) || set -- openenv verifiers
for name in "$@"; do
  [[ "$name" == openenv || "$name" == verifiers ]] || { echo "Name openenv or verifiers, not '$name'." >&2 && exit 2; }
done
launch/setup.sh

exec 9<launch/bridges.sh
flock 9 # two first runs at once would install over each other
for name in "$@"; do
  venv=".venv-$name" lock="launch/locks/$name.txt"
  stamp="$(sha256sum "$lock")"
  [[ "$(cat "$venv/setup-stamp" 2>/dev/null)" != "$stamp" ]] || continue
  echo "Setting up $venv. It takes about 500 MB." >&2
  .venv/bin/uv venv --quiet --allow-existing --python .venv/bin/python "$venv"
  .venv/bin/uv pip install --quiet --python "$venv/bin/python" --no-deps --requirement "$lock"
  # Compiles only the modules in use, in a fraction of the time of --compile-bytecode.
  env -u PYTHONDONTWRITEBYTECODE "$venv/bin/python" -c "import ${modules[$name]}"
  echo "$stamp" >"$venv/setup-stamp"
done
