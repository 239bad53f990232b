#!/usr/bin/env bash
# Two ssh hosts, each with its own network, processes, home and /tmp. Run it in new network, PID and mount namespaces,
# which have no route out; everything ends with it.
#   hosts.sh FOLDER VENV
set -euo pipefail
folder=$1 venv=$2

if [ "${3:-}" ]; then
  host=$folder/host$3
  until ip link set eth0 up 2>/dev/null; do sleep 0.1; done
  ip link set lo up
  ip address add "10.77.0.$3/24" dev eth0
  hostname "host$3"
  mkdir -p "$host"/{home,tmp}
  cp "$folder/key" "$folder/key.pub" "$host/home"
  sed 's#^root:.*#root::0:0::/home:/bin/bash#' /etc/passwd >"$host/passwd"
  printf '127.0.0.1 localhost\n10.77.0.%s host%s\n' "$3" "$3" >"$host/hosts"
  mount --bind "$host/passwd" /etc/passwd
  mount --bind "$host/hosts" /etc/hosts
  # The host has Ray and vLLM, but not the checkout: warmpod must come from the wheel.
  mount --bind "$venv" /mnt
  mount --bind "$host/home" /home
  mount --bind "$host/tmp" /tmp
  [ ! -d "$venv" ] || mount -t tmpfs none "$(dirname "$venv")"
  mount -t tmpfs none /dev/shm
  mount -t tmpfs none /run
  mkdir /run/sshd
  /usr/sbin/sshd -D -q -f /dev/null -h /home/key -o AuthorizedKeysFile=/home/key.pub -o StrictModes=no &
  wait # as the first process, the shell also reaps orphans
  exit
fi

ssh-keygen -q -t ed25519 -N '' -f "$folder/key"
ip link set lo up
ip link add switch type bridge
ip address add 10.77.0.1/24 dev switch
ip link set switch up
for number in 10 11; do
  unshare --net --pid --mount --uts --fork --mount-proc bash "$0" "$folder" "$venv" $number &
  until [ "$(readlink /proc/$!/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.1; done
  ip link add "link$number" type veth peer name eth0 netns $!
  ip link set "link$number" master switch up
done
touch "$folder/ready"
wait
