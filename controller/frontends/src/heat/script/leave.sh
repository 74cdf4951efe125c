# shellcheck shell=sh disable=SC2154
# The server leaves its node. Stops what its scripts have started, and deletes the files that its user data has made.

# A script that was cut off has not noted what it started. After an hour, too much of what is new may be somebody else's.
[ -z "$(find "$server/before" -mmin -60 2>/dev/null)" ] || end_watch
touch "$server/started" 2>/dev/null || exit 0

# The machine needs these, even if a script happened to be what started them.
is_spared() {
  case $1 in
    ssh* | systemd-* | dbus* | stoker-* | user@* | user-runtime-dir@* | *getty* | polkit* | cloud-* | NetworkManager* | network.* | networking.* | \
      ifup@* | wg-quick@* | nftables.* | firewalld.* | ufw.* | iptables.* | ip6tables.* | netfilter-persistent.*) return 0 ;;
    *) return 1 ;;
  esac
}

signal_all() { for pid in $2; do kill -s "$1" "$pid" 2>/dev/null || true; done; }
members_of() { grep -ls "/$1\$" /proc/[0-9]*/cgroup | cut -d/ -f3; }

end_processes() {
  pids=$(members_of "$1")
  [ -n "$pids" ] || return 0
  echo "ending the processes that a script left running"
  signal_all TERM "$pids"
  for _ in $(seq 100); do [ -z "$(members_of "$1")" ] || sleep 0.1; done
  signal_all KILL "$(members_of "$1")"
}

noted() { sed -n "s/^$1 //p" "$server/started" | sort -u; }

# A script may have started a container that the node had before, as by starting its engine.
is_own() {
  created=$($1 inspect --format '{{json .Created}}' "$2" | tr -d '"')
  [ -n "$created" ] && [ "$(date -d "$created" +%s)" -ge "$(cat "$server/since")" ]
}

# Containers come first, since their engine may be among the units.
for engine in docker podman; do
  for container in $(noted $engine); do
    if $engine stop "$container" >/dev/null 2>&1 && is_own $engine "$container"; then
      $engine rm --force "$container" >/dev/null 2>&1 || true
      echo "removed the container $container"
    fi
  done
done
noted enabled | while read -r unit; do
  if ! is_spared "$unit" && systemctl --quiet disable -- "$unit" 2>/dev/null; then echo "disabled $unit"; fi
done
noted unit | while read -r unit; do
  if ! is_spared "$unit" && is_active "$unit"; then
    echo "stopping $unit"
    systemctl stop -- "$unit" || echo "$unit could not be stopped, and is left running"
  fi
done
for unit in $(noted processes); do end_processes "$unit"; done
noted file | while IFS= read -r path; do
  # Its folder may since have become a link to anywhere.
  if [ -f "$path" ] && [ "$(readlink -f "$path")" = "$path" ]; then rm -v "$path"; fi
done
rm -rf "$server"
