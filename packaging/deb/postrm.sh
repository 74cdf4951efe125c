#!/bin/sh
set -e
if [ "$1" = purge ]; then
  deb-systemd-helper purge @NAME@.service
  rm -rf /var/lib/@NAME@
  # The rest of /etc/stoker belongs to deployed services, which go on running.
  if [ "$DPKG_MAINTSCRIPT_PACKAGE" = stoker-agent ]; then rm -f /etc/stoker/join-token /etc/stoker/controller-proxy; fi
fi
if [ "$1" = remove ] && [ -d /run/systemd/system ]; then
  systemctl --system daemon-reload || true
fi
