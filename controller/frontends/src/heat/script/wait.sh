# shellcheck shell=sh disable=SC2154
folder=$home/signals/$handle
now() { cut -d. -f1 /proc/uptime; }
deadline=$(($(now) + seconds))
told=
private "$state"
met=$(cat "$state/$handle" 2>/dev/null || echo 0)
while [ "$met" -lt "$total" ]; do
  count=0
  for signal in "$folder"/*; do
    [ -f "$signal" ] || continue
    if has '[sS]tatus' '"FAILURE"' "$signal"; then fail "the wait condition got a failure: $(cat "$signal")"; fi
    count=$((count + 1))
  done
  [ "$count" -lt "$wanted" ] || break
  [ "$(now)" -le "$deadline" ] || fail "the wait condition timed out after ${seconds}s, with $count of $wanted signals from this node"
  [ "$told" = "$count" ] || echo "waiting for signals: $count of $wanted have come"
  told=$count
  sleep 0.2
done
[ "$met" -ge "$total" ] || echo "$total" | store "$state/$handle"
report "$folder"
