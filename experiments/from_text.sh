#!/bin/sh
# From a folder of raw text to a tokenizer, a trained model, samples and a report.
# Keys replace those of from_text.yaml. The same command goes on after an interruption.
set -eu
here=$(dirname "$0")
case ${1:--} in -*)
  echo "usage: $0 FOLDER [OUT_DIR] [--key=value ...]" >&2
  exit 2
esac
text=$1 out=out/from_text
shift
case ${1:--} in -*) ;; *) out=$1; shift ;; esac
for key; do
  case $key in --out[_-]dir=*) out=${key#*=} ;; esac
done

"${BACKSPOOL:-$here/../build/backspool}" sweep "$here/from_text.yaml" \
  --dataset="$text" --out_dir="$out" "$@"

for samples in "$out"/*/samples.txt; do
  if [ ! -f "$samples" ]; then
    echo "no run has finished; see $out/report.html" >&2
    exit 1
  fi
  run=${samples%/*}
  printf '\ntokenizer  %s\nmodel      %s\nsamples    %s\n' \
    "$run/best/tokenizer.json" "$run/best" "$samples"
done
printf 'report     %s\n' "$out/report.html"
