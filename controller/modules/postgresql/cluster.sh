#!/bin/sh
# Written by Stoker, which overwrites changes.
# Inspects and prepares the cluster $VERSION/main. The first argument says what to do.
# The only thing that it ever deletes is its own unfinished copy of the primary.
set -eu
cd /
export LC_ALL=C

BIN=/usr/lib/postgresql/$VERSION/bin
CONFIG=/etc/postgresql/$VERSION/main/postgresql.conf
# PostgreSQL numbers whatever a user creates from here on.
FIRST_USER_OID=16384

refuse() {
  echo "$*" >&2
  exit 1
}

[ -e "$CONFIG" ] || refuse "There is no cluster $VERSION/main. Create it with: pg_createcluster $VERSION main"
DATA=$(pg_conftool --short "$VERSION" main show data_directory)
COPYING=$DATA.stoker-copying
COPIED=$DATA.stoker-copied
# Machines from one image share the identifier of their empty cluster. This random text is only in copies of the primary.
MARK=$DATA/stoker-mark
ACCOUNTS_DIGEST=/var/lib/postgresql/$VERSION/stoker-accounts.sha256

as_postgres() {
  HOME=/var/lib/postgresql setpriv --reuid postgres --regid postgres --init-groups "$@"
}

is_running() {
  as_postgres "$BIN/pg_ctl" status --pgdata "$DATA" >/dev/null 2>&1
}

# The running server may still have another port than its settings say.
sql() {
  is_running || refuse "The cluster $VERSION/main is not running."
  as_postgres "$BIN/psql" --no-psqlrc --quiet --no-align --tuples-only --set ON_ERROR_STOP=1 --set VERBOSITY=terse \
    --port "$(sed -n 4p "$DATA/postmaster.pid")" --dbname postgres "$@"
}

# control FOLDER FIELD
control() {
  "$BIN/pg_controldata" "$1" | sed -n "s/^$2: *//p"
}

# A primary and all of its copies have the same identifier.
identifier() {
  control "$1" 'Database system identifier'
}

is_empty() {
  [ ! -e "$DATA" ] || [ -z "$(ls -A "$DATA")" ]
}

is_standby() {
  [ -e "$DATA/standby.signal" ]
}

is_cloned() {
  is_standby && [ "$(identifier "$DATA")" = "$PRIMARY_IDENTIFIER" ]
}

# Nobody has created anything in it: no table, database, user, function or the like.
is_untouched() {
  # Tables and databases are files with their numbers as names, so a cluster that has any is never opened.
  [ -z "$(find "$DATA/base" "$DATA/pg_tblspc" -printf '%f\n' | awk -v first="$FIRST_USER_OID" '$0 + 0 >= first')" ] || return 1
  if [ -e "$DATA/recovery.signal" ] || [ -e "$DATA/backup_label" ]; then
    return 1
  fi
  query="SELECT 'objects:' || count(*) FROM (SELECT oid FROM pg_largeobject_metadata"
  for catalog in pg_authid pg_database pg_namespace pg_class pg_proc pg_type; do
    query="$query UNION ALL SELECT oid FROM $catalog WHERE oid >= $FIRST_USER_OID"
  done
  query="$query) AS created"
  for database in postgres template1; do
    if is_running; then
      answer=$(sql --dbname "$database" --command "$query")
    else
      answer=$(echo "$query" | as_postgres "$BIN/postgres" --single --config-file="$CONFIG" -c log_checkpoints=off "$database")
    fi
    echo "$answer" | grep -qw objects:0 || return 1
  done
}

guard_primary() {
  if is_standby; then
    refuse "This node is a replica, and Stoker never promotes one. To make it the primary," \
      "stop the old primary, and then run here: pg_ctlcluster $VERSION main promote"
  fi
  if [ ! -e "$MARK" ] || [ "$(as_postgres cat "$MARK")" != "$KNOWN_MARK" ]; then
    refuse "This node does not have the data of the stack's earlier primary. Restore that data here, or make a replica the primary." \
      "To go on with what this node has, deploy with --rerun and the name of the step that uses the module."
  fi
}

guard_replica() {
  [ -n "$PRIMARY_IDENTIFIER" ] || refuse "The primary $PRIMARY has not said which cluster it has."
  if is_cloned; then
    return
  fi
  advice="Stoker does not overwrite it. If $PRIMARY is the right primary, stop PostgreSQL here and move $DATA away."
  if is_standby; then
    refuse "This node is a replica of another cluster than the one on $PRIMARY. $advice"
  fi
  is_empty || is_untouched || refuse "This node has a cluster that may hold data, and is not a replica of $PRIMARY. $advice"
  if [ -L "$DATA" ] || mountpoint --quiet "$DATA"; then
    refuse "$DATA is a link or a mount point, so a copy cannot take its place. Mount the disk at a folder above it."
  fi
}

# The copy gets its place by renames, so a later attempt can go on from wherever this one stops.
clone() {
  guard_replica
  if [ ! -e "$COPIED" ]; then
    as_postgres rm -rf "$COPYING"
    as_postgres "$BIN/pg_basebackup" --dbname "$CONNINFO" --no-password --pgdata "$COPYING" --checkpoint fast --wal-method stream
    as_postgres touch "$COPYING/standby.signal"
    sync "$COPYING/standby.signal" "$COPYING"
    as_postgres mv --no-target-directory "$COPYING" "$COPIED"
  fi
  if [ "$(identifier "$COPIED")" != "$PRIMARY_IDENTIFIER" ]; then
    refuse "$COPIED is not a copy of the cluster that $PRIMARY had when it was installed. Move it away."
  fi

  systemctl stop "postgresql@$VERSION-main"
  if is_running; then
    pg_ctlcluster --skip-systemctl-redirect "$VERSION" main stop
  fi
  # Somebody may have written to it during the copy.
  guard_replica
  if ! is_empty; then
    as_postgres mv --no-target-directory "$DATA" "$DATA.before-clone-$(date +%Y%m%dT%H%M%S)"
  fi
  as_postgres mv --no-target-directory "$COPIED" "$DATA"
  sync "$(dirname "$DATA")"
}

# Covers what is declared and what the server has, so a change to either shows. No password is sent to the server.
accounts_digest() {
  found=$(sql <<'SQL'
\set users `printenv USER_NAMES`
\set databases `printenv DATABASES`
SELECT rolname, rolpassword, rolcanlogin, rolreplication FROM pg_authid
WHERE rolname IN (SELECT json_array_elements_text(:'users')::name) ORDER BY 1;
SELECT datname, datdba FROM pg_database WHERE datname IN (SELECT json_object_keys(:'databases')::name) ORDER BY 1;
SQL
  ) || exit
  { printenv USERS DATABASES && echo "$found"; } | sha256sum
}

validate() {
  as_postgres "$BIN/postgres" -C port --config-file="$CONFIG" >/dev/null
  # A server that is reloaded with a bad rule keeps its old rules, and only logs the error.
  if is_running && as_postgres "$BIN/pg_isready" --quiet --port "$(sed -n 4p "$DATA/postmaster.pid")"; then
    errors=$(sql --command "SELECT format('pg_hba.conf, line %s: %s', line_number, error) FROM pg_hba_file_rules WHERE error IS NOT NULL")
    [ -z "$errors" ] || refuse "$errors"
  fi
}

case $1 in
  identify)
    if [ "$ROLE" = primary ]; then
      [ -e "$DATA/global/pg_control" ] || refuse "The primary has no cluster in $DATA."
      identifier "$DATA"
    fi
    ;;
  mark)
    if [ "$ROLE" = primary ]; then
      if [ ! -s "$MARK" ]; then
        as_postgres tee "$MARK" </proc/sys/kernel/random/uuid >/dev/null
        sync "$MARK" "$DATA"
      fi
      as_postgres cat "$MARK"
    fi
    ;;
  guard)
    if [ "$ROLE" = primary ]; then guard_primary; else guard_replica; fi
    ;;
  validate) validate ;;
  is-cloned) is_cloned ;;
  clone) clone ;;
  has-accounts)
    digest=$(accounts_digest)
    [ -e "$ACCOUNTS_DIGEST" ] && [ "$digest" = "$(as_postgres cat "$ACCOUNTS_DIGEST")" ]
    ;;
  make-accounts)
    sql </etc/stoker/postgresql/accounts.sql
    digest=$(accounts_digest)
    umask 077
    echo "$digest" | as_postgres tee "$ACCOUNTS_DIGEST" >/dev/null
    ;;
  check-primary)
    in_recovery=$(sql --command 'SELECT pg_is_in_recovery()')
    [ "$in_recovery" = f ] || refuse "The primary is in recovery, and takes no writes."
    ;;
  check-replica)
    status=$(sql --command 'SELECT status FROM pg_stat_wal_receiver')
    [ "$status" = streaming ] || refuse "The replica is not streaming. See /var/log/postgresql/postgresql-$VERSION-main.log."
    ;;
  *) refuse "There is no command $1." ;;
esac
