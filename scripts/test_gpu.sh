#!/usr/bin/env bash
# Runs every test of the GPU on an NVIDIA card, once for each set of kernels.
# Usage: test_gpu.sh [--no-build] [--sanitize] [native] [compute_80] [portable] [lanes64]
set -euo pipefail
cd "$(dirname "$0")/.."

builds=true sanitizes=false sets=()
for argument; do
  case $argument in
    --no-build) builds=false ;;
    --sanitize) sanitizes=true ;;
    native | compute_80 | portable | lanes64) sets+=("$argument") ;;
    *) sed -n '3s/^# //p' scripts/test_gpu.sh >&2 && exit 2 ;;
  esac
done
((${#sets[@]})) || sets=(native compute_80 portable lanes64)

if $builds; then
  cmake --preset release -DBACKSPOOL_TESTS=ON -DBACKSPOOL_CUDA=ON
  # shellcheck disable=SC2046
  cmake --build --preset release --target all $(printf '%s\n' "${sets[@]}" | grep -E 'compute_80|lanes64')
fi

# Sets the environment for a set of kernels. A missing plug-in would quietly leave the default one.
choose() {
  export BACKSPOOL_PLUGINS=$PWD/build BACKSPOOL_KERNELS=
  case $1 in
    portable) BACKSPOOL_KERNELS=portable ;;
    compute_80 | lanes64) BACKSPOOL_PLUGINS+=/$1 ;;
  esac
  [[ -f $BACKSPOOL_PLUGINS/libbackspool_cuda.so ]] ||
    { echo "$1: there is no $BACKSPOOL_PLUGINS/libbackspool_cuda.so" >&2 && exit 1; }
  [[ $(build/kernels_tests --gtest_list_tests) == */cuda* ]] ||
    { echo "$1: no card can be used; $(build/backspool info | grep cuda)" >&2 && exit 1; }
}

# Prints a log's name and a command on each line. The op table's references take far longer than its
# kernels, so it is split among the cores.
jobs_for() {
  local shards=$(($(nproc) / 2 + 1))
  for ((i = 0; i < shards; ++i)); do
    local shard="env GTEST_TOTAL_SHARDS=$shards GTEST_SHARD_INDEX=$i"
    echo "kernels-$i $shard build/kernels_tests --gtest_filter=*/cuda"
    if $sanitizes; then
      echo "sanitizer-$i $shard compute-sanitizer --error-exitcode=1 build/kernels_tests --gtest_filter=*/cuda:-*31Bits*"
    fi
  done
  [[ $1 != lanes64 ]] || return 0 # It is too slow for whole models.
  for program in build/*_tests; do
    [[ $program == */kernels_tests ]] || echo "${program#build/} $program --gtest_filter=*/cuda"
  done
  if $has_pytest; then echo "pytest $python -m pytest tests -k cuda${xdist:+ -n $shards}"; fi
}

python=${BACKSPOOL_PYTHON:-python3} has_pytest=true
if ! "$python" -c 'import pytest' 2>/dev/null; then
  has_pytest=false
  echo "$python has no pytest, so the commands are not tested."
fi
xdist=$("$python" -c 'import xdist; print(1)' 2>/dev/null) || true

logs=build/gpu_logs status=0
rm -rf $logs
for set in "${sets[@]}"; do
  choose "$set"
  mkdir -p "$logs/$set"
  # shellcheck disable=SC2016
  if jobs_for "$set" | OMP_NUM_THREADS=1 xargs -L 1 -P "$(nproc)" sh -c \
    'log=$0/$1.log; shift; "$@" >"$log" 2>&1 || { echo "== $log"; tail -n 20 "$log"; exit 1; }' "$logs/$set"; then
    echo "$set: passed"
  else
    echo "$set: FAILED"
    status=1
  fi
done
exit $status
