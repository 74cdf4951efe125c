#!/bin/sh
# Written by Stoker, which overwrites changes.
# Takes a member out of haproxy's traffic with `drain`, and puts it back with `resume`.
set -eu

# For awk, on a line of the servers' state. A member with several ports or listeners has a server for each, named MEMBER:PORT.
# shellcheck disable=SC2016
IS_MEMBER='$4 == ENVIRON["STOKER_MEMBER_NAME"] || index($4, ENVIRON["STOKER_MEMBER_NAME"] ":") == 1 || $5 == ENVIRON["STOKER_MEMBER_ADDRESS"]'

ask() {
  echo "$1" | socat -t 5 - UNIX-CONNECT:/run/haproxy-stoker.sock
}

# Only the drained servers are saved for the next reload. 8 is that administrative state.
save_state() {
  all=$(ask 'show servers state')
  echo "$all" | awk 'NR == 1 || $7 == 8' >"$STATE.new"
  rm -f /etc/haproxy/stoker-*.state
  mv "$STATE.new" "$STATE"
}

has_sessions() {
  ask 'show stat' | awk -F, -v server="$1" '$1 "/" $2 == server && $5 > 0 { busy = 1 } END { exit !busy }'
}

# After a reload, the previous process finishes its own requests, and the new one does not count those.
has_old_connections() {
  current=$(ask 'show info' | awk '$1 == "Pid:" { print $2 }')
  case $STOKER_MEMBER_ADDRESS in
    *:*) member="[$STOKER_MEMBER_ADDRESS]" ;;
    *) member=$STOKER_MEMBER_ADDRESS ;;
  esac
  connections=$(ss --no-header --tcp --numeric --processes dst "$member") || exit
  echo "$connections" | grep '"haproxy"' | grep -qv "pid=$current,"
}

# systemd gives no answer while it executes itself anew, and a haproxy that is starting may have read its saved state.
is_running() {
  until substate=$(systemctl show --property SubState --value haproxy) && [ "${substate#start}" = "$substate" ]; do
    sleep 0.1
  done
  case $substate in
    running | reload*) ;;
    *) return 1 ;;
  esac
}

exec 9>/run/stoker-haproxy.lock
flock 9
if ! is_running; then
  # It sends no requests. It must not start with a healthy member drained.
  if [ "$1" = resume ] && [ -e "$STATE" ]; then
    awk "!($IS_MEMBER)" "$STATE" >"$STATE.new"
    mv "$STATE.new" "$STATE"
  fi
  exit 0
fi
# There is none if the member is not listed yet, or not any more.
listed=$(ask 'show servers state')
servers=$(echo "$listed" | awk "$IS_MEMBER"' { print $2 "/" $4 }')
for server in $servers; do
  if [ "$1" = drain ]; then
    ask "set server $server state drain"
  else
    # Stoker has just found it healthy, and the next member must not go before the monitor has noticed.
    ask "set server $server state ready; set server $server health up"
  fi
done
save_state
flock -u 9

if [ "$1" = drain ]; then
  for server in $servers; do
    while has_sessions "$server"; do sleep 0.1; done
  done
  while has_old_connections; do sleep 0.1; done
fi
