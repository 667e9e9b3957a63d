#!/usr/bin/env bash
# Formatting, lint and type checks. $BACKSPOOL_PYTHON, or else python3, must have ruff and mypy,
# and `make test-programs` must have built the program and the package for it.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${BACKSPOOL_PYTHON:-python3}

git ls-files -z '*.h' '*.cpp' '*.cu' '*.cuh' | xargs -0 clang-format-14 --dry-run --Werror
git ls-files -z '*.h' '*.cpp' '*.cu' '*.cuh' | xargs -0 "$python" scripts/check_commas.py
"$python" -m ruff format --check .
"$python" -m ruff check .
git ls-files -z '*.py' '*.pyi' ':!tests' | xargs -0r "$python" -m mypy
"$python" scripts/check_arrows.py
"$python" scripts/check_reading_order.py
"$python" scripts/write_keys.py --check
"$python" experiments/benchmarks/measurements.py --check

# clang 14 cannot parse CUDA's device headers, so .cu files have only their compiler's warnings.
cmake --preset lint >/dev/null
grep -oP '"file": "\K.*\.(cxx|cpp)(?=")' build-lint/compile_commands.json | sort -u |
  xargs -d '\n' -n 1 -P "$(nproc)" clang-tidy-14 -p build-lint --quiet
echo "Lint passed."
