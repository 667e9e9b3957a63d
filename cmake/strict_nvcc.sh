#!/usr/bin/env bash
# Runs a compiler, and fails if ptxas made the wgmmas of a kernel wait for each other. That costs
# much of their speed, but it is only a remark, which -Werror lets through.
said=$("$@" 2>&1)
status=$?
[[ -z $said ]] || printf '%s\n' "$said" >&2
[[ $said != *'wgmma.mma_async instructions are serialized'* ]] || exit 1
exit $status
