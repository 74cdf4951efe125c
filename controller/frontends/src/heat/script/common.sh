# shellcheck shell=sh disable=SC2154
set -eu
home=/var/lib/stoker-heat
state=$home/steps/$step
server=$home/servers/$stack

private() { (umask 077 && mkdir -p "$@"); }

fail() {
  printf '%s\n' "$*" >&2
  exit 1
}

# Replaces a file with standard input, whole or not at all.
store() { cat >"$1.new" && sync "$1.new" && mv -f "$1.new" "$1" && sync "${1%/*}"; }

# The step's result is the files in a folder.
report() {
  for file in "$1"/*; do
    if [ -f "$file" ]; then printf '%s %s\n' "${file##*/}" "$(base64 <"$file" | tr -d '\n')"; fi
  done >"$STOKER_OUTPUTS/result"
}

# Whether a file of JSON has a key that fits the first pattern, with a value that starts as the second says.
has() { tr '\n' ' ' <"$3" | grep -Eq "[{,][[:space:]]*\"$1\"[[:space:]]*:[[:space:]]*$2"; }

# Before a script that may signal. If it is running again, its earlier failure no longer counts.
open_handles() {
  for handle in $handles; do
    private "$home/signals/$handle"
    printf %s "$signaller" | store "$home/signal"
    for signal in "$home/signals/$handle"/*; do
      if [ -f "$signal" ] && has '[sS]tatus' '"FAILURE"' "$signal"; then rm "$signal"; fi
    done
  done
}

# systemd gives no answer while it executes itself anew, as after its own upgrade.
ask_systemd() { until systemctl "$@" 2>/dev/null; do sleep 0.1; done; }
is_active() { ask_systemd show --property=ActiveState --value -- "$1" | grep -Eqx 'active|reloading|refreshing'; }

# The units that are running or enabled, and the containers that are running. Each line has a kind and a name.
inventory() {
  ask_systemd list-units --plain --no-legend --state=active,activating --type=service,socket,timer,path | sed 's/ .*//; s/^/unit /'
  for link in /etc/systemd/system/*.wants/*; do echo "enabled ${link##*/}"; done
  if is_active docker.service; then docker ps --quiet | sed 's/^/docker /'; fi
  if [ -d /run/libpod ]; then podman ps --quiet | sed 's/^/podman /'; fi
}

# Around a user's script. `started` gets what it has started, for the day when the server leaves. A node that the stack
# has not taken as a server has no such folder.
begin_watch() {
  [ -d "$server" ] || return 0
  end_watch
  sed -n 's|.*/\(stoker-[^/]*\.service\)$|processes \1|p' /proc/self/cgroup | sort -u >>"$server/started"
  inventory 2>/dev/null | store "$server/before"
}
end_watch() {
  [ -e "$server/before" ] || return 0
  inventory 2>/dev/null | grep -Fxvf "$server/before" >>"$server/started" || true
  sync "$server/started"
  rm "$server/before"
}

# Runs the DELETE of what the step's deployment has replaced.
delete_replaced() {
  for replaced in "$state"/replaced.*; do
    [ -e "$replaced" ] || continue
    sh "$replaced"
    rm "$replaced"
  done
}

forget() {
  for handle in $handles; do rm -rf "$home/signals/$handle"; done
  rm -rf "$state"
}
