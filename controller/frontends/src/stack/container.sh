#!/bin/sh
# Written by Stoker, which overwrites changes.
# Stops and removes a service's container, and never anybody else's.
# Usage: prepare|stop|remove NAME LABEL
set -eu
action=$1 name=$2 label=$3
engine=$(command -v docker || command -v podman) || {
  echo "the node has neither Docker nor podman" >&2
  exit 1
}

# Prints the whole id of the container that has exactly this name and fits the further options, if there is one.
# The engines' own commands would also take a name for the beginning of an id.
find_container() {
  listed=$("$engine" ps --all --no-trunc --format '{{.ID}} {{.Names}}' "$@") || return
  echo "$listed" | while read -r id names; do
    case ",$names," in *",$name,"*) echo "$id" ;; esac
  done
}

# Stoker 0.1.0 gave no label. Such a container is the service's if the service's main process is what runs it.
runs_unlabelled() {
  [ -n "${MAINPID-}" ] || return 1
  case $(tr '\0' ' ' <"/proc/$MAINPID/cmdline") in
  *" --label=$label "*) return 1 ;;
  *" run --rm --name=$name "*) return 0 ;;
  *) return 1 ;;
  esac
}

# The label alone would not do: whatever runs from a committed copy of the container inherits it.
if [ "$action" = stop ] && runs_unlabelled; then
  ours=$(find_container)
else
  ours=$(find_container --filter "label=$label")
fi

if [ -n "$ours" ]; then
  # The engine may be removing the container by itself at this moment, and then these fail.
  if [ "$action" = stop ]; then "$engine" stop "$ours" || true; fi
  "$engine" rm --force "$ours" || true
elif [ "$action" = prepare ] && [ -n "$(find_container)" ]; then
  echo "a container named $name exists, and Stoker did not make it; rename or remove it, or rename the service" >&2
  exit 1
fi
