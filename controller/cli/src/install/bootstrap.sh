#!/bin/sh
# Takes a bare machine to an enrolled node. It follows package.sh.
set -eu
# cloud-init waits for the first try, while this file is there.
trap 'rm -f awaited' EXIT

if ! installed; then
  if [ -f proxy ]; then
    http_proxy=$(cat proxy)
    export http_proxy https_proxy="$http_proxy"
  fi
  fetch
  # cloud-init's other commands may need the package manager's lock, and not wait for it.
  while [ ! -f awaited ] && systemctl list-jobs | grep -q cloud-final; do sleep 1; done
  install_fetched
fi

# Only now, when the machine has its own host name, which becomes the node's.
mkdir -p /etc/stoker
keep_controller_proxy
if [ -f join-token ]; then mv join-token /etc/stoker/; fi
systemctl enable --now stoker-agent.service

systemctl disable stoker-bootstrap.service
rm -r /etc/systemd/system/stoker-bootstrap.service /var/lib/stoker-bootstrap
