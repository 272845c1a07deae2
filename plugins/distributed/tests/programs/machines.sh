#!/usr/bin/env bash
# machines.sh COUNT MPIEXEC ARGUMENTS...: makes that many "machines", and runs the job on them.
# It must itself be in new network and mount namespaces, which take everything with them at the end.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [[ $1 == -x ]]; then # mpiexec calls it back, in place of ssh
  exec ip netns exec "$2" bash -c "${*:3}"
fi

count=$1 mpiexec=$2 hosts=()
mount -t tmpfs none /run
ip link set lo up
ip link add name switch type bridge
ip address add 10.0.0.254/24 dev switch
ip link set switch up
for number in $(seq "$count"); do
  hosts+=("${host:=10.0.0.$number}")
  ip netns add "$host"
  ip link add name "port$number" type veth peer name eth0 netns "$host"
  ip link set "port$number" master switch up
  ip -n "$host" address add "$host/24" dev eth0
  ip -n "$host" link set eth0 up
  ip -n "$host" link set lo up
  unset host
done

install -m 755 "$0" /run/ssh
export UCX_TLS=tcp,self UCX_NET_DEVICES=eth0 FI_PROVIDER=tcp FI_TCP_IFACE=eth0
"$mpiexec" -launcher ssh -launcher-exec /run/ssh -localhost 10.0.0.254 \
  -hosts "$(IFS=, && echo "${hosts[*]}")" "${@:3}"
