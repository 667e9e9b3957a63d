#!/usr/bin/env bash
# Installs build/ and unpacks its .deb. Each must train, sample and serve with nothing from the
# checkout, and outside CMake projects must build against the first.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cmake --install build --prefix "$work/first" >/dev/null
mv "$work/first" "$work/moved"
(cd build && cpack -B "$work/packages" >/dev/null)
dpkg-deb --extract "$work"/packages/*.deb "$work/deb"
depends=$(dpkg-deb --field "$work"/packages/*.deb Depends)
[[ $depends == *libhwy* && $depends != *mpi* ]] || { echo "Wrong dependencies: $depends" >&2; exit 1; }
cp -r README.md experiments/{backprop,finetune} "$work"
checkout=$PWD
cd "$work"

for prefix in moved deb/usr; do
  if ldd $prefix/bin/backspool $prefix/lib/backspool/*.so | grep -F "$checkout/"; then exit 1; fi
  $prefix/bin/backspool info
  $prefix/bin/backspool train $prefix/share/backspool/configs/demo.yaml --dataset=README.md \
    --block_size=16 --max_iters=5 --eval_iters=1 --overwrite
  $prefix/bin/backspool sample -m out/demo -k 20
  coproc server { exec $prefix/bin/backspool serve -m out/demo --port=0; }
  read -r url <&"${server[0]}"
  python3 -c '
import http.client, sys
server = http.client.HTTPConnection(sys.argv[1])
server.request("GET", "/")
sys.exit(b"<title>Backspool" not in server.getresponse().read())' "${url#http://}" || { kill $!; exit 1; }
  kill $!
  wait $!
done

for project in backprop finetune; do
  cmake -S $project -B $project/build -G Ninja -DCMAKE_PREFIX_PATH="$work/moved" >/dev/null
  cmake --build $project/build
done
finetune/build/finetune moved/share/doc/backspool/docs/training.md | python3 -c '
import re, sys
before, after = map(float, re.findall(r"\(loss ([\d.]+)\)", sys.stdin.read()))
sys.exit(after >= before)'
backprop/build/perceptron cpu 16 | python3 -c '
import json, sys
figures = json.load(sys.stdin)
sys.exit(figures["last_loss"] > 0.9 * figures["first_loss"])'
echo "The install works."
