#!/bin/sh
set -eu
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
chmod 755 "$folder"

if [ "$MANAGER" = apt ]; then
  stoker-agent download "$VERSION" >"$folder/agent.deb"
  DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 apt-get install --yes --quiet --allow-downgrades \
    -o DPkg::Lock::Timeout=-1 -o Dpkg::Use-Pty=false "$folder/agent.deb"
else
  stoker-agent download "$VERSION" >"$folder/agent.rpm"
  dnf install --assumeyes --disablerepo='*' "$folder/agent.rpm"
fi
