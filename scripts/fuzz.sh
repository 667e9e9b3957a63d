#!/usr/bin/env bash
# Fuzzes the readers of users' files and requests with libFuzzer, under AddressSanitizer and UBSan.
# Usage: fuzz.sh [SECONDS FOR EACH [READER...]]
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install_packages.sh build test fuzz
cmake --preset fuzz >/dev/null
cmake --build build-fuzz --target fuzz program

readers=("${@:2}")
((${#readers[@]})) || mapfile -t readers < <(ls tests/fuzz/seeds)
for reader in "${readers[@]}"; do
  found=build-fuzz/$reader
  mkdir -p "$found/corpus"
  READER=$reader OMP_NUM_THREADS=1 TMPDIR=/dev/shm build-fuzz/fuzz -max_total_time="${1:-600}" \
    -max_len=8192 -timeout=10 -close_fd_mask=2 -artifact_prefix="$found/" \
    "$found/corpus" "tests/fuzz/seeds/$reader" 2>"$found/log" ||
    { tail -n 40 "$found/log"; exit 1; }
  echo "$reader: $(tail -n 1 "$found/log")"
done
