#!/usr/bin/env bash
# Installs whichever Debian or Ubuntu packages of the named groups are missing.
# Usage: install_packages.sh [build] [test] [browser] [lint] [fuzz] [neon] [plugins]
set -euo pipefail

declare -A groups=(
  [build]="g++ cmake ninja-build pkg-config ccache libhwy-dev libyaml-cpp-dev libfmt-dev
           nlohmann-json3-dev libpcre2-dev libutf8proc-dev libxxhash-dev libcurl4-openssl-dev
           libarchive-dev libcsv-dev libssl-dev zlib1g-dev libboost-dev"
  [test]="libgtest-dev libgmock-dev python3-pytest"
  [browser]="chromium"
  [lint]="clang-format-14 clang-tidy-14 libomp-14-dev"
  [fuzz]="clang-14 libclang-rt-14-dev libomp-14-dev"
  [neon]="g++-aarch64-linux-gnu qemu-user"
  [plugins]="libopenmpi-dev openmpi-bin libxrt-dev uuid-dev hipcc libamdhip64-dev dpkg-dev file procps"
)

# environment.yml has the same packages.
if [[ -n ${CONDA_PREFIX:-} && -e $CONDA_PREFIX/include/hwy/highway.h ]]; then exit 0; fi
if ! command -v apt-get >/dev/null; then
  echo "No apt-get here, so nothing is installed. environment.yml lists what the build needs." >&2
  exit 0
fi

missing=()
for group in "$@"; do
  for package in ${groups[$group]}; do
    status=$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null || true)
    [[ $status == installed* ]] || missing+=("$package")
  done
done
((${#missing[@]})) || exit 0

echo "Installing ${missing[*]}" >&2
as_root=()
if ((EUID != 0)); then
  if ! command -v sudo >/dev/null; then
    echo "That needs root. Without it, use: conda env create -f environment.yml" >&2
    exit 2
  fi
  as_root=(sudo)
fi
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
  apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
