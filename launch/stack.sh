# shellcheck shell=bash disable=SC2034
# For the other scripts: which environment TRAIN_GRPO_STACK chooses, and the prefix of its locks.
case "${TRAIN_GRPO_STACK:-}" in
  "" | default) venv=.venv locks=launch/locks/ ;;
  newest) venv=.venv-newest locks=launch/locks/newest- ;;
  *) echo "TRAIN_GRPO_STACK is '$TRAIN_GRPO_STACK'. Set it to newest, or leave it unset." >&2 && exit 2 ;;
esac
