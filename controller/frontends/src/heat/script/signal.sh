#!/bin/sh
# Stands for curl in a wait handle's `curl_cli`: signal HANDLE [curl's options]
set -eu
folder=/var/lib/stoker-heat/signals/$1
shift
body=
while [ $# -gt 0 ]; do
  case $1 in
    -d | --data | --data-binary | --data-ascii | --data-raw | --json)
      body=$2
      shift
      ;;
    -d*) body=${1#-d} ;;
  esac
  shift
done
case $body in @*) body=$(cat -- "${body#@}") ;; esac

draft=$(mktemp "$folder/.XXXXXX")
printf %s "$body" >"$draft"
sync "$draft"
id=$(tr '\n' ' ' <"$draft" | sed -nE 's/.*[{,][[:space:]]*"(id|UniqueId)"[[:space:]]*:[[:space:]]*("([^"]*)"|([0-9]+)).*/\3\4/p')
if [ -n "$id" ]; then
  mv -f "$draft" "$folder/$(printf %s "$id" | tr -c 'A-Za-z0-9-' _ | cut -c-200)"
else
  id=$(($(find "$folder" -type f ! -name '.*' | wc -l) + 1))
  until ln "$draft" "$folder/$id" 2>/dev/null; do
    [ -e "$folder/$id" ] || exit 1
    id=$((id + 1))
  done
  rm "$draft"
fi
sync "$folder"
printf 'HTTP/1.1 200 OK\r\n\r\n'
