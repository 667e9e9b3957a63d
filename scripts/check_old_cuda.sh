#!/usr/bin/env bash
# Compiles the Hopper kernels with an old nvcc from conda-forge, whose ptxas is quicker to make wgmmas
# wait for each other. It needs micromamba. Usage: check_old_cuda.sh [VERSION]
set -euo pipefail
cd "$(dirname "$0")/.."

version=${1:-12.6}
toolkit=${XDG_CACHE_HOME:-$HOME/.cache}/backspool/cuda-$version
[[ -x $toolkit/bin/nvcc ]] || micromamba create -y -p "$toolkit" -c conda-forge "cuda-nvcc-impl=$version"

printf '%s\n' framework/backends/gpu/cuda/{flash,fused}_*.cu |
  xargs -t -P "$(nproc)" -I {} cmake/strict_nvcc.sh "$toolkit/bin/nvcc" -std=c++20 -O2 -I. \
    --expt-relaxed-constexpr -Werror all-warnings -DBACKSPOOL_NVIDIA_KERNELS \
    -gencode=arch=compute_90a,code=sm_90a -cubin {} -o /dev/null
