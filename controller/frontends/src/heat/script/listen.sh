#!/bin/sh
# Written by Stoker, which overwrites changes.
# Takes one HTTP request on standard input, and passes its body on as a wait handle's signal.
set -eu
read -r _ path _
length=0
while IFS= read -r line && header=$(printf %s "$line" | tr -d '\r ' | tr '[:upper:]' '[:lower:]') && [ -n "$header" ]; do
  case $header in
    content-length:*) length=${header#*:} ;;
    expect:100-continue) printf 'HTTP/1.1 100 Continue\r\n\r\n' ;;
  esac
done
if ! grep -Fxq -- "$path" /etc/stoker/heat-signals/paths; then
  printf 'HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n'
  exit
fi
head -c "$length" | sh /var/lib/stoker-heat/signal "$(echo "$path" | cut -d/ -f2)" --data-binary @- >/dev/null
printf 'HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n'
