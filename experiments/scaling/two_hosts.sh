#!/usr/bin/env bash
# Trains on two ranks that can meet only over TCP, each in a network namespace of its own, and
# checks that they end with the weights of two ranks that share memory. It needs root.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
work=$(mktemp -d)
a=backspool-a-$$ b=backspool-b-$$
trap 'ip netns del $a; ip netns del $b; rm -rf "$work"' EXIT

ip netns add $a
ip netns add $b
ip link add link0 netns $a type veth peer name link0 netns $b
number=1
for host in $a $b; do
  ip -n $host address add 10.77.0.$((number++))/24 dev link0
  ip -n $host link set link0 up
  ip -n $host link set lo up
done

# Stands in for ssh. The second host gets a name of its own, so that MPI takes it for another machine.
cat >"$work/enter" <<END
#!/bin/sh
shift
exec ip netns exec $b unshare --uts sh -c "hostname second; \$*"
END
chmod +x "$work/enter"

cd "$root"
for layout in --shard_optimizer --tensor_parallel=2 --pipeline_parallel=2; do
  train=("${BACKSPOOL:-$root/build/backspool}" train configs/demo.yaml --device=cpu --threads=1
    --max_iters=20 --eval_iters=2 --overwrite "$layout")
  options=(--allow-run-as-root --oversubscribe --bind-to none -n 2 --mca pml ob1)
  mpirun "${options[@]}" --mca btl self,vader "${train[@]}" --out_dir="$work/shared"
  ip netns exec $a mpirun "${options[@]}" --host 10.77.0.1,10.77.0.2 --mca btl self,tcp \
    --mca plm_rsh_agent "$work/enter" "${train[@]}" --out_dir="$work/tcp"
  cmp "$work"/{shared,tcp}/last/model.safetensors
  echo "$layout: the weights are the same"
done
echo "$(ip netns exec $b cat /sys/class/net/link0/statistics/rx_bytes) bytes crossed to the second host"
