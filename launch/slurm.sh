#!/usr/bin/env bash
# Train under Slurm, and requeue at the time limit:
#   sbatch --nodes 4 --gpus-per-node 8 --time 4:00:00 launch/slurm.sh --config FILE [key.path=value ...]
# Submit from the checkout, or name it in TRAIN_GRPO_ROOT. Without one, this runs the train-grpo that is on PATH.
# Options given to sbatch override these:
#SBATCH --job-name=train_grpo
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

refuse() {
  echo "Error: $1" >&2
  exit 2
}

[[ -n "${SLURM_JOB_ID:-}" ]] || refuse "Submit this script with sbatch."
root="${TRAIN_GRPO_ROOT:-${SLURM_SUBMIT_DIR:-$PWD}}" # sbatch runs a copy of this file, from another folder
if [[ -x "$root/launch/run.sh" ]]; then
  launcher=("$root/launch/run.sh")
elif [[ -z "${TRAIN_GRPO_ROOT:-}" ]] && installed="$(command -v train-grpo)"; then
  launcher=("$installed" launch)
  echo "Running $installed." >&2
else
  refuse "$root has no launch/run.sh. Submit from the checkout, or set TRAIN_GRPO_ROOT to it.
For an installed package, leave TRAIN_GRPO_ROOT unset, and submit with train-grpo on PATH."
fi
limit="${MAX_REQUEUES:-20}"
requeues="${SLURM_RESTART_COUNT:-0}"
[[ "$limit" =~ ^(0|[1-9][0-9]*)$ ]] || refuse "MAX_REQUEUES must be a whole number of at least 0, but is '$limit'."

# srun passes USR1 on to its tasks, but would answer TERM by killing them.
step=""      # the process id of srun
warned=""    # set by USR1, which Slurm sends before the time limit
cancelled="" # set by TERM
stop() {
  signalled=1
  if [[ -n "$step" ]]; then
    kill -USR1 "$step" 2>/dev/null || true
  fi
}
trap 'warned=1; stop' USR1
trap 'cancelled=1; stop' TERM

export NNODES="$SLURM_JOB_NUM_NODES" MASTER_PORT="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
MASTER_ADDR="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
export MASTER_ADDR REQUEUE_EXIT_CODE=75

code=$REQUEUE_EXIT_CODE
if [[ -z "$warned$cancelled" ]]; then
  # --wait ends nodes that wait for one that has failed. Killing them at once would replace the trainer's exit code.
  # shellcheck disable=SC2016 # each task expands its own SLURM_NODEID
  srun --ntasks="$NNODES" --ntasks-per-node=1 --cpu-bind=none --export=ALL --kill-on-bad-exit=0 --wait=120 \
    bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' task "${launcher[@]}" "$@" &
  step=$!
  signalled=1
  while [[ -n "$signalled" ]]; do # a trapped signal interrupts wait, so wait again
    signalled=""
    code=0
    wait "$step" || code=$?
  done
fi

case "$code" in
  "$REQUEUE_EXIT_CODE") code=0 ;;
  0 | 2 | 3 | 4 | 5 | 130) exit "$code" ;;
  *) [[ -n "$warned" ]] || exit "$code" ;; # after the warning, run.sh leaves a crash's restart to the next job
esac
if [[ -n "$cancelled" ]]; then
  exit "$code"
elif ((requeues >= limit)); then
  echo "The run is unfinished, and MAX_REQUEUES=$limit is used up. Submit it again to go on." >&2
  exit "$code"
fi
echo "Requeue $((requeues + 1)) of $limit." >&2
scontrol requeue "$SLURM_JOB_ID"
