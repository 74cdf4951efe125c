# shellcheck shell=sh disable=SC2154
# What a server's user data is made of. As with cloud-init, one part's failure stops no other.
private "$state"
open_handles
begin_watch
cd /
failed=

noting() {
  what=$1
  shift
  "$@" </dev/null || {
    printf '%s failed with status %s\n' "$what" "$?" >&2
    failed="$failed, $what"
  }
}

# The text of a script.
run_part() {
  rm -f "$state/part"
  (umask 077 && printf %s "$1" >"$state/part" && chmod 700 "$state/part") || return
  "$state/part"
}

# An ordinary user's link must not send root's write elsewhere.
through_roots_links() (
  path=$1
  while [ "$path" != / ]; do
    if [ -L "$path" ]; then
      [ "$(stat -c %u "$path")" = 0 ] || fail "$path is a link that an ordinary user owns"
      target=$(readlink "$path")
      case $target in /*) ;; *) target=$(dirname "$path")/$target ;; esac
      [ "$2" -lt 40 ] && through_roots_links "$target" $(($2 + 1)) || exit 1
    fi
    path=$(dirname "$path")
  done
)

# A path, a mode, an owner, whether to append, whether it is gzipped, and the content in Base64.
write_file() (
  through_roots_links "$1" 0 && mkdir -p "$(dirname "$1")" && path=$(readlink -f "$1") && draft=$(mktemp "$path.XXXXXX") || exit
  trap 'rm -f "$draft"' EXIT
  if [ -d "$server" ] && [ ! -e "$path" ]; then printf 'file %s\n' "$path" | head -n 1 >>"$server/started"; fi
  if [ "$4" = true ] && [ -e "$path" ]; then cat "$path" >"$draft" || exit; fi
  if [ "$5" = true ]; then unpack='gzip -d'; else unpack='cat'; fi
  printf %s "$6" | base64 -d | $unpack >>"$draft" && chown -- "$3" "$draft" && chmod "$2" "$draft" && sync "$draft" && mv -fT "$draft" "$path"
)

# `update`, `upgrade`, or `install` and packages, each as NAME or NAME=VERSION.
packages() (
  verb=$1
  shift
  if command -v apt-get >/dev/null; then
    export DEBIAN_FRONTEND=noninteractive
    [ "$verb" != upgrade ] || verb=dist-upgrade
    exec apt-get --quiet --yes -o DPkg::Lock::Timeout=600 -o Dpkg::Options::=--force-confold "$verb" -- "$@"
  fi
  [ "$verb" != update ] || verb=makecache
  for package; do
    shift
    set -- "$@" "$(printf %s "$package" | tr '=' -)"
  done
  exec dnf --assumeyes "$verb" "$@"
)

finish() {
  end_watch
  rm -f "$state/part"
  [ -z "$failed" ] || fail "of the user data, these failed: ${failed#, }"
}
