#!/bin/sh
# Installs the agent or the controller from a release build, and starts it under systemd.
# Usage, as root: packaging/install.sh agent|controller
set -eu
source=$(dirname "$0")/..

case ${1:-} in
agent) program=stoker-agent ;;
controller) program=controller ;;
*)
  echo "usage: $0 agent|controller" >&2
  exit 2
  ;;
esac

install -m 0755 "$source/target/release/$program" /usr/bin/
install -m 0644 "$source/systemd/stoker-$1.service" /etc/systemd/system/
systemctl daemon-reload
systemctl enable "stoker-$1.service"
systemctl restart "stoker-$1.service"
