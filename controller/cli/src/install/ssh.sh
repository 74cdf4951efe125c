#!/bin/sh
# Enrols a machine that already exists. It follows package.sh, in a folder that also has `join-token`.

[ -d /run/systemd/system ] || { echo "this machine does not run systemd" && exit 1; }
if ! installed; then
  [ -s packages ] || { echo "the agent is not installed, and the controller has no packages of it; start the controller with --packages DIR, or give --package-url" && exit 1; }
  if ! command -v curl >/dev/null; then
    apt_get update
    apt_get install --no-install-recommends curl ca-certificates
  fi
  fetch
  install_fetched || install_fetched
fi

# A proxy that does not work must not cut off a node that was connected.
give_up() {
  if [ -f earlier-proxy ]; then
    install -m 0600 earlier-proxy /etc/stoker/controller-proxy
    systemctl try-restart stoker-agent.service
  fi
  exit 1
}
if [ -f controller-proxy ] && ! cmp -s controller-proxy /etc/stoker/controller-proxy; then
  cat /etc/stoker/controller-proxy >earlier-proxy 2>/dev/null || true
  keep_controller_proxy
  systemctl try-restart stoker-agent.service || give_up
fi

# Joining again would replace the node's labels, and so could take its stacks off it.
# The line has the serial number of the authority that every node knows, during a rotation too.
if grep -qsF "$(sed -n 2p authority.pem)" /var/lib/stoker-agent/identity.json; then
  has_joined=false
  systemctl enable --now --quiet stoker-agent.service
else
  has_joined=true
  stoker-agent join - <join-token || give_up
fi

for _ in $(seq 150); do
  if stoker-agent status >printed; then
    "$has_joined" || echo "stoker-was-enrolled"
    sed -n 's/^enrolled: as \([^,]*\),.*/stoker-node: \1/p' printed
    exit 0
  fi
  # The node has been removed, so it has no labels left to keep.
  if ! "$has_joined" && grep -q 'is not enrolled with this key' printed; then
    has_joined=true
    stoker-agent join - <join-token || give_up
  fi
  sleep 0.2
done
echo "the machine is enrolled, and its agent has not connected: $(sed -n 's/^agent: *//p' printed)"
give_up
