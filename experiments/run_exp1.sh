#!/bin/sh
# The depth sweep. Arguments such as --max_iters=1000 are passed on.
root=$(dirname "$0")/..
exec "${BACKSPOOL:-$root/build/backspool}" sweep "$root/configs/exp1_depth.yaml" "$@"
