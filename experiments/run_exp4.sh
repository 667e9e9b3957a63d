#!/bin/sh
# The experts sweep. Arguments such as --max_minutes=5 are passed on.
root=$(dirname "$0")/..
exec "${BACKSPOOL:-$root/build/backspool}" sweep "$root/configs/exp4_experts.yaml" "$@"
