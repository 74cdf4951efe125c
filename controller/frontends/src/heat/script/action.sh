# shellcheck shell=sh disable=SC2154
# Carries out one action of a deployment, as Heat's agent would. `load_ACTION` sets `tool` and `config`,
# `launch_ACTION` executes a script with its inputs, and `each_output` calls a function for each declared output.
scripts=/var/lib/heat-config/heat-config-script
results=$state/results

# Runs a command with its output going to the log, and the end of each stream to a file. A child that lives on with
# those streams neither holds this up nor loses its reader.
captured() {
  mkfifo "$work/out" "$work/err" "$work/out.copy" "$work/err.copy"
  # shellcheck disable=SC2094
  exec 9<>"$work/out" 3<"$work/out" 4>"$work/out" 9<>"$work/err" 5<"$work/err" 6>"$work/err" 9>&-
  tail -c 196608 4>&- 6>&- <"$work/out.copy" >"$results/stdout" &
  out_keeper=$!
  tail -c 196608 4>&- 6>&- <"$work/err.copy" >"$results/stderr" &
  err_keeper=$!
  tee "$work/out.copy" 4>&- 6>&- <&3 &
  out_copier=$!
  tee "$work/err.copy" 4>&- 6>&- <&5 &
  err_copier=$!
  status=0
  (exec </dev/null >&4 2>&6 3<&- 4>&- 5<&- 6>&- && "$@") || status=$?
  exec 4>&- 6>&-
  (sleep 2 && kill "$out_copier" "$err_copier") >/dev/null 2>&1 &
  watcher=$!
  wait "$out_copier" "$err_copier" 2>/dev/null || true
  kill "$watcher" 2>/dev/null || true
  wait "$out_keeper" "$err_keeper"
  cat <&3 >/dev/null 2>&1 &
  cat <&5 >/dev/null 2>&1 &
  exec 3<&- 5<&-
}

# Each takes an output's name, the name of its result, that as a pattern for JSON, and whether it tells of an error.
collect() {
  [ -e "$heat_outputs_path.$1" ] || return 0
  cat "$heat_outputs_path.$1" >"$results/$2"
  if [ "$4" = true ]; then
    printf '%s : %s\n' "$1" "$(cat "$results/$2")" >&2
    [ "$status" -ne 0 ] || status=1
  fi
}
judge() {
  if [ "$4" = true ] && has "$3" '[^n[:space:]]' "$work/answer" && [ "$status" -eq 0 ]; then status=1; fi
}

run_script() {
  case $config in '#!'*) ;; *) fail 'the script cannot be executed, since it has no #! line' ;; esac
  private "$scripts" /var/run/heat-config/heat-config-script
  export heat_outputs_path="/var/run/heat-config/heat-config-script/$id"
  (umask 077 && printf %s "$config" >"$scripts/$id" && chmod 700 "$scripts/$id")
  cd "$scripts"
  captured "launch_$1" "$scripts/$id"
  echo "$status" >"$results/status"
  each_output collect
}

find_hook() {
  hook=
  for folder in /var/lib/heat-config/hooks /usr/libexec/heat-config/hooks "${HEAT_CONFIG_HOOKS:-/nonexistent}"; do
    if [ -f "$folder/$tool" ]; then hook=$folder/$tool; fi
  done
  [ -n "$hook" ] || fail "this node has no hook for the group $tool, in /usr/libexec/heat-config/hooks or /var/lib/heat-config/hooks"
}

run_hook() {
  status=0
  # A hook logs its inputs on standard error, so that is shown only if it has nothing else to say.
  printf '{"id": "%s", %s' "$id" "$config" | "$hook" >"$work/answer" 2>"$work/said" || status=$?
  if [ "$(tr -d '[:space:]' <"$work/answer" | cut -c1)" = '{' ]; then
    status=0
    if has deploy_status_code '"?-?[1-9]' "$work/answer"; then status=1; fi
    each_output judge
    # An output that this answer lacks keeps its value from one of the last few.
    for age in 4 3 2 1; do
      if [ -e "$results/answer.$((age - 1))" ]; then mv -f "$results/answer.$((age - 1))" "$results/answer.$age"; fi
      [ "$(cat "$work/answer" "$results"/* 2>/dev/null | wc -c)" -lt 700000 ] || rm -f "$results/answer.$age"
    done
    rm -f "$results/stdout" "$results/stderr" "$results/status"
    tee "$results/answer.0" <"$work/answer"
    echo
  elif [ -s "$work/answer" ] || [ "$status" -ne 0 ]; then
    tail -c 196608 "$work/answer" | tee "$results/stdout"
    tail -c 196608 "$work/said" | tee "$results/stderr" >&2
    echo "$status" >"$results/status"
  fi
}

# In a shell of its own. It leaves the outcome in `outcome`.
act() {
  "load_$1"
  outcome=0
  [ -n "$tool" ] || return 0
  # This is no failure of the user's script, so NO_SIGNAL does not hide it.
  [ "$tool" = script ] || find_hook
  id=$(cat /proc/sys/kernel/random/uuid)
  work=$state/work
  rm -rf "$work"
  private "$work" "$results"
  open_handles
  begin_watch
  set +e
  (
    set -e
    if [ "$tool" = script ]; then run_script "$1"; else run_hook; fi
    exit "$status"
  )
  outcome=$?
  set -e
  end_watch
  rm -rf "$work" "${scripts:?}/$id" "/var/run/heat-config/heat-config-script/$id".*
  if [ "$outcome" -ne 0 ] && [ "$unheard" = true ]; then
    echo "it failed with status $outcome, which NO_SIGNAL hides" >&2
    outcome=0
  fi
  [ "$outcome" -eq 0 ] || exit "$outcome"
}
