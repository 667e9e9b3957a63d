#!/usr/bin/env bash
# Makes a wheel of what build/ has compiled, and uses it from a clean environment elsewhere.
# $BACKSPOOL_PYTHON, or else python3, must have the packages in .ci/oracle.txt and .ci/oracle_pypi.txt.
# Usage: check_wheel.sh [BUILD]
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(command -v "${BACKSPOOL_PYTHON:-python3}")
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

PATH=$PATH:${python%/*} "$python" -m pip wheel -q --no-deps --no-build-isolation -w "$work" \
  --config-settings=build-dir="${1:-build}" .
cd "$work"
"$python" -m venv clean
clean/bin/pip install -q ./*.whl
package=$(echo "$work"/clean/lib/python*/site-packages/backspool)

# Only a plug-in may need more of the machine than its C and C++ runtimes.
if ldd "$package"/{_core*.so,bin/backspool} | grep -F '=>' | grep -vF "$package/" |
  grep -vE '^\s*lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+)\.so'; then exit 1; fi
for plugin in "$checkout/${1:-build}"/libbackspool_*.so; do
  [[ ! -e $plugin ]] || test -f "$package/lib/backspool/${plugin##*/}"
done
clean/bin/backspool info
if [[ -f $package/lib/backspool/libbackspool_parquet.so ]]; then
  if ldd "$package/lib/backspool/libbackspool_parquet.so" | grep -E 'arrow|parquet' | grep -vF "$package/"; then exit 1; fi
  "$python" -c 'import pyarrow as a, pyarrow.parquet as p; p.write_table(a.table({"text": ["a b"]}), "t.parquet")'
  clean/bin/backspool prepare t.parquet --tokenizer byte -o tokens
fi

cp "$checkout/experiments/pirate.py" .
env -u PYTHONPATH clean/bin/python pirate.py | tee reply.txt
grep -q '^Arr, .* matey!$' reply.txt
[[ $(head -c 4 pirate.gguf) == GGUF ]]

# Its own OpenMP and OpenSSL must get on with PyTorch's and Python's.
mkdir beside && ln -s "$package" beside/
cd "$checkout"
BACKSPOOL=$work/clean/bin/backspool PYTHONPATH=$work/beside "$python" -m pytest tests/python/test_beside.py
echo "The wheel works."
