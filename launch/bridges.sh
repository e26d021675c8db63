#!/usr/bin/env bash
# Install the bridges' optional packages from launch/locks/, or only those that are named: launch/bridges.sh openenv
# reasoning-gym goes into the trainer's environment, and each of the others into a .venv-NAME.
# Does nothing if they are up to date.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
declare -A modules=([openenv]=openenv.core.env_server [reasoning-gym]=reasoning_gym [verifiers]=verifiers.v1)
(($#)) || set -- openenv verifiers reasoning-gym
for name in "$@"; do
  [[ -n "$name" && -n "${modules[$name]:-}" ]] || { echo "Name one of ${!modules[*]}, not '$name'." >&2 && exit 2; }
done
source launch/stack.sh
trainers="$venv" uv="$venv/bin/uv"
launch/setup.sh

exec 9<launch/bridges.sh
flock 9 # two first runs at once would install over each other
for name in "$@"; do
  venv=".venv-$name" lock="launch/locks/$name.txt"
  [[ "$name" != reasoning-gym ]] || venv="$trainers"
  inputs=("$lock")
  [[ "$venv" != "$trainers" ]] || inputs+=("$venv/setup-stamp") # a new set-up may have replaced its packages
  stamp="$(cat "${inputs[@]}" | sha256sum)"
  [[ "$(cat "$venv/$name-stamp" 2>/dev/null)" != "$stamp" ]] || continue
  echo "Installing $name in $venv." >&2
  [[ "$venv" == "$trainers" ]] || "$uv" venv --quiet --allow-existing --python "$trainers/bin/python" "$venv"
  "$uv" pip install --quiet --python "$venv/bin/python" --no-deps --requirement "$lock"
  # Compiles only the modules in use, in a fraction of the time of --compile-bytecode.
  env -u PYTHONDONTWRITEBYTECODE "$venv/bin/python" -c "import ${modules[$name]}"
  echo "$stamp" >"$venv/$name-stamp"
done
