#!/usr/bin/env bash
# Gives an image the user that Kubernetes pods run as: uid 1000, gid 1000, at home in /home/warmpod.
set -euo pipefail
getent group 1000 >/dev/null || groupadd --gid 1000 warmpod
if entry=$(getent passwd 1000); then
  # The 310P's base has HwHiAiUser there, and its entry point needs that name.
  usermod --gid 1000 --home /home/warmpod "${entry%%:*}"
else
  useradd --no-log-init --uid 1000 --gid 1000 --home-dir /home/warmpod --shell /bin/bash warmpod
fi
install --directory --owner 1000 --group 1000 --mode 755 /home/warmpod
