#!/bin/sh
# Written by Stoker, which overwrites changes.
# Points the lines of /etc/hosts that give this host a loopback address at ADDRESS. Without one, it puts them back.
# Usage: hosts.sh [ADDRESS]
set -eu
hosts=$(realpath /etc/hosts)
draft=$hosts.stoker-draft
trap 'rm -f "$draft"' EXIT

cp --archive --remove-destination "$hosts" "$draft"
awk -v address="${1-}" -v host="$(uname -n)" '
  function set_address(to) { sub(/[^ \t]+/, to) }

  # Whether the line is for this host, and not for localhost as well.
  function is_own(    field, own) {
    if ($1 !~ /^127\./ && $1 != "::1") return 0
    own = $1 == "127.0.1.1"
    for (field = 2; field <= NF && $field !~ /^#/; field++) {
      if ($field ~ /^(ip6-)?localhost/) return 0
      if ($field == host) own = 1
    }
    return own
  }

  # Empty lines are held back until the next line is printed.
  /^$/ { gap = gap "\n"; next }

  /# stoker: was [0-9.:]+$/ {
    original = $NF
    sub(/ ?# stoker: was [0-9.:]+$/, "")
    set_address(original)
  }

  is_own() {
    # With `manage_etc_hosts: localhost`, cloud-init adds an empty line and its own line anew at each boot.
    words = $0
    gsub(/[ \t]+/, " ", words)
    if (seen[words]++) { gap = ""; next }
    if (address != "") {
      original = $1
      set_address(address)
      $0 = $0 " # stoker: was " original
    }
  }

  { print gap $0; gap = "" }
  END { printf "%s", gap }
' "$hosts" >"$draft"

if [ "$(cat "$draft")" != "$(cat "$hosts")" ]; then
  sync "$draft"
  # A file that is mounted, as in a container, cannot be replaced.
  mv "$draft" "$hosts" 2>/dev/null || cat "$draft" >"$hosts"
fi
