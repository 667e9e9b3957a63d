#!/usr/bin/env bash
# Runs the op table on the NEON kernels, under qemu, on a Debian machine of another architecture.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install_packages.sh build test neon
work=build-neon
mkdir -p $work/lists/partial

if [[ ! -d $work/usr ]]; then
  arm=(-oAPT::Architecture=arm64 -oAPT::Architectures=arm64 "-oDir::State::Lists=$PWD/$work/lists" -qq)
  apt-get "${arm[@]}" update
  (cd $work && apt-get "${arm[@]}" download libhwy1 libhwy-dev libgtest-dev)
  for package in "$work"/*.deb; do dpkg-deb --extract "$package" $work; done
fi

libraries=$work/usr/lib/aarch64-linux-gnu
compile=(aarch64-linux-gnu-g++ -std=c++20 -fopenmp -fno-math-errno -ffp-contract=off -DFMT_HEADER_ONLY
  '-DBACKSPOOL_PLUGIN_STAMP=""' -I. -idirafter /usr/include)
printf '#include "%s"\n' framework/core/*.cpp framework/backends/{backend,devices}.cpp \
  framework/backends/cpu/{cpu_backend,sampling,scratch,panels/engine,panels/layout}.cpp \
  tests/support/devices.cpp tests/kernels/*.cpp >$work/rest.cpp
"${compile[@]}" -O2 -c framework/backends/cpu/dispatch.cpp -o $work/kernels.o &
"${compile[@]}" -O1 -c $work/rest.cpp -o $work/rest.o
"${compile[@]}" -O2 -c framework/backends/cpu/panels/portable.cpp -o $work/panels.o
wait $!
"${compile[@]}" $work/*.o -L$libraries -lhwy -lgtest_main -lgtest -o $work/kernels_tests
tests=(qemu-aarch64 -L /usr/aarch64-linux-gnu -E "LD_LIBRARY_PATH=$libraries" "$work/kernels_tests")
"${tests[@]}" "$@"
BACKSPOOL_SIMD=neon "${tests[@]}" '--gtest_filter=Panels.*'  # Without dot products.
