#!/usr/bin/env bash
# For setup.sh: launch/prerequisites.sh GPU|CPU PYTHON prints a line for each thing that this machine lacks.
# An empty PYTHON leaves out the checks that need it.
set -euo pipefail
device="$1"
python="$2"

check_driver() {
  local version needed=580
  version="$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>&1 | sed -n 1p || true)"
  if [[ ! "$version" =~ ^([0-9]+)\. ]]; then
    echo "nvidia-smi gives no driver version, but '$version'. Install NVIDIA driver $needed or later."
  elif ((BASH_REMATCH[1] < needed)); then
    echo "The NVIDIA driver is $version, too old for CUDA 13. Install driver $needed or later."
  fi
}

# Triton builds a launcher for its kernels at run time. It takes CC as one word, else gcc, else clang, and never cc.
check_compiler() {
  local compiler folder fix="Install one (apt install build-essential, or dnf install gcc), or name it in CC."
  compiler="${CC-$(command -v gcc || command -v clang || true)}"
  if [[ ! -v CC && -z "$compiler" ]]; then
    echo "Triton needs a C compiler, and neither gcc nor clang is on PATH. $fix"
  elif ! command -v "$compiler" >/dev/null; then
    echo "Triton needs a C compiler, and CC is '$compiler', which is no program. Name one, without options, or unset CC."
  else
    folder="$(mktemp -d)"
    echo '#include <stdlib.h>' >"$folder/probe.c"
    if ! "$compiler" "$folder/probe.c" -shared -fPIC -o "$folder/probe.so" >"$folder/log" 2>&1; then
      echo "Triton needs a C compiler, and $compiler cannot build a library ($(sed -n 1p "$folder/log")). $fix"
    fi
    rm -r "$folder"
  fi
}

check_headers() {
  local folder
  folder="$("$python" -c 'import sysconfig; print(sysconfig.get_path("include", "posix_prefix"))')"
  if [[ ! -f "$folder/Python.h" ]]; then
    echo "Triton needs Python's headers, and $folder has no Python.h." \
      "Install them (apt install $package-dev, or dnf install $package-devel)."
  fi
}

check_libnuma() {
  if ! "$python" -c 'import ctypes; ctypes.CDLL("libnuma.so.1")' 2>/dev/null; then
    echo "vLLM's CPU build needs libnuma. Install it (apt install libnuma1, or dnf install numactl-libs)."
  fi
}

check_venv() {
  if [[ "$python" != .venv*/bin/python ]] && ! "$python" -c 'import ensurepip, venv' 2>/dev/null; then
    echo "$python cannot create an environment. Install its venv module (apt install $package-venv)."
  fi
}

# On a CPU the trainer compiles nothing.
if [[ "$device" == GPU ]]; then
  check_driver
  check_compiler
fi
if [[ -n "$python" ]]; then
  package="$("$python" -c 'import sys; print("python%d.%d" % sys.version_info[:2])')"
  check_venv
  if [[ "$device" == GPU ]]; then
    check_headers
  else
    check_libnuma
  fi
fi
