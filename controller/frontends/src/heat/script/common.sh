# shellcheck shell=sh disable=SC2154
set -eu
home=/var/lib/stoker-heat
state=$home/steps/$step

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
      if [ -f "$signal" ] && has status '"FAILURE"' "$signal"; then rm "$signal"; fi
    done
  done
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
