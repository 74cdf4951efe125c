#!/bin/sh
set -e
case $1 in configure | abort-*) ;; *) exit 0 ;; esac

if [ -f /usr/lib/sysusers.d/@NAME@.conf ]; then
  systemd-sysusers @NAME@.conf
fi
# A unit that somebody has disabled stays so.
if deb-systemd-helper --quiet was-enabled @NAME@.service; then
  deb-systemd-helper enable @NAME@.service
else
  deb-systemd-helper update-state @NAME@.service
fi
# Steps and deployed services are units of their own, so a restart leaves them alone.
if [ -d /run/systemd/system ]; then
  systemctl --system daemon-reload
  deb-systemd-invoke restart @NAME@.service || true
fi
