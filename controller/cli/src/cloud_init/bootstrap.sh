#!/bin/sh
set -eu
# cloud-init waits for the first try, while this file is there.
trap 'rm -f awaited' EXIT

fetch() {
  while read -r its_format architecture digest server url; do
    [ "$its_format" = "$format" ] || continue
    [ "$architecture" = any ] || [ "$architecture" = "$(uname -m)" ] || continue
    set -- --fail --silent --show-error --globoff --connect-timeout 10 --speed-limit 1 --speed-time 60
    if [ "$server" = controller ]; then
      set -- "$@" --cacert authority.pem --noproxy '*'
    else
      set -- "$@" --location --proto-redir '=https'
    fi
    curl "$@" --output "agent.$format" "$url" || continue
    [ "$digest" = - ] || [ "$(sha256sum <"agent.$format")" = "$digest  -" ] && return
    echo "the package does not have the SHA-256 $digest, so it is not installed"
  done <packages
  echo "no .$format of the agent for $(uname -m) could be had"
  return 1
}

installed() {
  [ -x /usr/bin/stoker-agent ] && ! dpkg-query --status stoker-agent 2>/dev/null | grep -Eq '^Status:.*(half-|unpacked)'
}

apt_get() { apt-get --yes -o DPkg::Lock::Timeout=600 "$@"; }

if ! installed; then
  if [ -f proxy ]; then
    http_proxy=$(cat proxy)
    export http_proxy https_proxy="$http_proxy"
  fi
  if [ -x /usr/bin/apt-get ]; then format=deb; else format=rpm; fi
  fetch
  # cloud-init's other commands may need the package manager's lock, and not wait for it.
  while [ ! -f awaited ] && systemctl list-jobs | grep -q cloud-final; do sleep 1; done
  export DEBIAN_FRONTEND=noninteractive
  if [ $format = rpm ]; then
    rpm --upgrade agent.rpm
  elif ! apt_get install --no-install-recommends ./agent.deb; then
    # For the next try: dpkg may have been cut short, or the image may have no package lists.
    dpkg --configure --pending || true
    apt_get update
    exit 1
  fi
fi

# Only now, when the machine has its own host name, which becomes the node's.
mkdir -p /etc/stoker
if [ -f join-token ]; then mv join-token /etc/stoker/; fi
systemctl enable --now stoker-agent.service

systemctl disable stoker-bootstrap.service
rm -r /etc/systemd/system/stoker-bootstrap.service /var/lib/stoker-bootstrap
