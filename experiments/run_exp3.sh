#!/bin/sh
# The heads sweep. Arguments such as --max_iters=1000 are passed on.
root=$(dirname "$0")/..
exec "${BACKSPOOL:-$root/build/backspool}" sweep "$root/configs/exp3_heads.yaml" "$@"
