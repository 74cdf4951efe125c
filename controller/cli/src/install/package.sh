#!/bin/sh
# Functions that install the agent. They work in the current folder, which has `packages` and `authority.pem`.
# It may have `controller-proxy` too.

if [ -x /usr/bin/apt-get ]; then format=deb; else format=rpm; fi
export DEBIAN_FRONTEND=noninteractive

keep_controller_proxy() {
  if [ -f controller-proxy ]; then install -D -m 0600 controller-proxy /etc/stoker/controller-proxy; fi
}

fetch() {
  while read -r its_format architecture digest server url; do
    [ "$its_format" = "$format" ] || continue
    [ "$architecture" = any ] || [ "$architecture" = "$(uname -m)" ] || continue
    set -- --fail --silent --show-error --globoff --connect-timeout 10 --speed-limit 1 --speed-time 60
    if [ "$server" = controller ] && [ -f controller-proxy ]; then
      # From a file, so that a password is on no command line.
      (umask 077 && sed 's/.*/proxy = &/' controller-proxy >curl-options)
      set -- "$@" --cacert authority.pem --noproxy '' --config curl-options
    elif [ "$server" = controller ]; then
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

install_fetched() {
  if [ $format = rpm ]; then
    rpm --upgrade agent.rpm
  elif ! apt_get install --no-install-recommends ./agent.deb; then
    # For the next try: dpkg may have been cut short, or the image may have no package lists.
    dpkg --configure --pending || true
    apt_get update
    return 1
  fi
}
