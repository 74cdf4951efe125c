# shellcheck shell=sh disable=SC2154
# Decides by Heat's rules what runs. `done` has the identity and the definition of the last action, if that succeeded.
private "$state"
last=$(cat "$state/done" 2>/dev/null || true)
if [ "$last" != "$identity $definition" ]; then
  case $last in
    "$identity "*) action=UPDATE ;;
    *)
      action=CREATE
      rm -rf "$results"
      if [ -n "$last" ] && [ -s "$state/delete" ]; then mv -f "$state/delete" "$state/replaced"; fi
      ;;
  esac
  store "$state/done" </dev/null
  act "$action"
  printf %s "$deletion" | store "$state/delete"
  if [ -d "$results" ]; then sync "$results" "$results"/* 2>/dev/null || true; fi
  printf '%s %s' "$identity" "$definition" | store "$state/done"
fi
report "$results"
if [ -e "$state/replaced" ]; then
  sh "$state/replaced"
  rm "$state/replaced"
fi
