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
      if [ -n "$last" ] && [ -s "$state/delete" ]; then mv -f "$state/delete" "$state/replaced.${last% *}"; fi
      # This is going back to what a failed one was to replace.
      rm -f "$state/replaced.$identity"
      ;;
  esac
  store "$state/done" </dev/null
  act "$action"
  if [ -d "$results" ]; then sync "$results" "$results"/* 2>/dev/null || true; fi
  printf '%s %s' "$identity" "$definition" | store "$state/done"
fi
printf %s "$deletion" | store "$state/delete"
report "$results"
delete_replaced
