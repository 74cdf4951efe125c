#!/bin/sh
# Written by Stoker, which overwrites changes.
# Loads the firewall's table again whenever something else has flushed or changed it.
set -eu

load() {
  /usr/sbin/nft --file /etc/stoker/firewall.nft
  loaded=$(/usr/sbin/nft list table inet stoker)
}

load
while sleep 2; do
  if [ "$(/usr/sbin/nft list table inet stoker 2>/dev/null)" != "$loaded" ]; then
    echo "the table was flushed or changed; loading it again"
    load
  fi
done
