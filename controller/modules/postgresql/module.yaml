description: |
  PostgreSQL on Debian or Ubuntu: one primary with its users and databases, and a streaming replica on each other node of the step.
  There is no automatic failover. It never deletes data, and removing it leaves the data.

params:
  version: {type: integer, min: 13, description: "The major version. The node's repositories must have the package postgresql-VERSION"}
  primary: {type: hosts, min: 1, max: 1, description: "The one node of the step that takes writes. Usually a group with one member, as in \"{{ groups.primary }}\""}
  port: {type: integer, default: 5432, min: 1024, max: 65535, description: The port that each server listens on}
  replication_password: {default: null, secret: true, pattern: '.+', description: The password with which replicas connect. It is required if the step has several nodes}
  users: {type: map, default: {}, secret: true, items: {min: 1}, description: "Each user's name, with its password"}
  databases:
    type: map
    default: {}
    description: The databases, by their names
    items:
      type: map
      keys:
        owner: {default: postgres, min: 1, description: The user who owns the database}
  access:
    type: list
    default: []
    description: Who may connect from other machines, always with a password. A change reloads the servers
    items:
      type: map
      keys:
        from: {type: hosts, pattern: '[0-9a-fA-F.:]+(/[0-9]{1,3})?', description: "Nodes, addresses, or networks such as 10.0.0.0/8"}
        users: &names {type: list, default: null, min: 1, items: {pattern: '[^"\x00-\x1f/][^"\x00-\x1f]*'}, description: "The users that the rule admits. Without a list, it admits every user"}
        databases: {<<: *names, description: "The databases that the rule opens. Without a list, it opens every database"}
  settings: {type: map, default: {}, items: {pattern: '.*'}, description: Further settings of postgresql.conf. A change restarts the servers}

vars:
  named: "{{ peers | selectattr('name', '==', params.primary[0].name) | list or peers | selectattr('address', '==', params.primary[0].address) | list }}"
  primary: "{{ vars.named[0] if vars.named else fail('the primary ' ~ params.primary[0].name ~ ' is not one of the nodes of this step') }}"
  is_primary: "{{ node.name == vars.primary.name }}"
  role: "{{ 'primary' if vars.is_primary else 'replica' }}"
  package: "{{ 'postgresql-' ~ params.version if node.facts.package_manager == 'apt' else fail('only Debian and Ubuntu are supported, and ' ~ node.name ~ ' has no apt') }}"
  folder: "/etc/postgresql/{{ params.version }}/main"
  replication_user: stoker_replication
  conninfo: "host={{ vars.primary.address }} port={{ params.port }} user={{ vars.replication_user }} passfile={{ vars.folder }}/replication.pgpass connect_timeout=10"
  own_users: "{{ {vars.replication_user: params.replication_password} if params.replication_password is not none else {} }}"

steps:
  # It comes before the package, which would make a cluster of its own that stands in the way of a rollback.
  version:
    env: {VERSION: "{{ params.version }}"}
    # A script that has failed would restart the servers that need this step.
    validate: |
      other=$(grep -ls ^auto /etc/postgresql/*/main/start.conf | grep -v "^/etc/postgresql/$VERSION/" | head -n 1)
      [ -n "$other" ] || exit 0
      echo "This node has a cluster of another version, in ${other%/*}." \
        "Stoker does not upgrade data: run pg_upgradecluster first, or give that version." >&2
      exit 1

  install:
    packages: ["{{ vars.package }}"]
    files:
      /etc/stoker/postgresql/cluster.sh: {template: cluster.sh}
      /etc/stoker/postgresql/accounts.sql: {template: accounts.sql}
    env: {VERSION: "{{ params.version }}", ROLE: "{{ vars.role }}"}
    run: |
      sh /etc/stoker/postgresql/cluster.sh identify >"$STOKER_OUTPUTS/primary_identifier"
      sh /etc/stoker/postgresql/cluster.sh mark >"$STOKER_OUTPUTS/primary_mark"
    outputs: [primary_identifier, primary_mark]

  # The stack remembers its cluster, so that a node without the data cannot take the primary's place.
  cluster:
    once_per: "{{ params.version }}"
    env: {MARK: "{{ steps.install.outputs.primary_mark | join }}"}
    run: printf %s "$MARK" >"$STOKER_OUTPUTS/mark"
    outputs: [mark]

  # No server is touched until the data on every node fits the node's role.
  guard:
    env:
      VERSION: "{{ params.version }}"
      ROLE: "{{ vars.role }}"
      PRIMARY: "{{ vars.primary.name }}"
      PRIMARY_IDENTIFIER: &identifier "{{ steps.install.outputs.primary_identifier | join }}"
      KNOWN_MARK: "{{ steps.cluster.outputs.mark[0] }}"
    unless: sh /etc/stoker/postgresql/cluster.sh guard 2>/dev/null
    run: sh /etc/stoker/postgresql/cluster.sh guard

  primary: &server
    needs: [guard]
    when: vars.is_primary
    files:
      "{{ vars.folder }}/conf.d/stoker.conf": {template: postgresql.conf.j2, owner: postgres, group: postgres, mode: "0640"}
      "{{ vars.folder }}/pg_hba.conf": {template: pg_hba.conf.j2, owner: postgres, group: postgres, mode: "0640", on_change: reload}
    env: {VERSION: "{{ params.version }}"}
    validate: sh /etc/stoker/postgresql/cluster.sh validate
    services: ["postgresql@{{ params.version }}-main"]
    check: {run: sh /etc/stoker/postgresql/cluster.sh check-primary}

  accounts:
    when: vars.is_primary
    env:
      VERSION: "{{ params.version }}"
      REPLICATION_USER: "{{ vars.replication_user }}"
      USERS: "{{ (fail('the user ' ~ vars.replication_user ~ ' belongs to the module') if vars.replication_user in params.users else params.users | combine(vars.own_users)) | to_json }}"
      USER_NAMES: "{{ params.users | combine(vars.own_users) | list | to_json }}"
      DATABASES: "{{ params.databases | to_json }}"
    unless: sh /etc/stoker/postgresql/cluster.sh has-accounts
    run: sh /etc/stoker/postgresql/cluster.sh make-accounts

  # It has no `when`, because a deploy refuses a script that picks nobody once the last replica has left.
  clone:
    needs: [accounts]
    files:
      "{{ vars.folder }}/replication.pgpass": {when: not vars.is_primary, template: pgpass.j2, owner: postgres, group: postgres, mode: "0600"}
    env:
      VERSION: "{{ params.version }}"
      ROLE: "{{ vars.role }}"
      PRIMARY: "{{ vars.primary.name }}"
      PRIMARY_IDENTIFIER: *identifier
      CONNINFO: "{{ vars.conninfo }}"
    unless: test "$ROLE" = primary || sh /etc/stoker/postgresql/cluster.sh is-cloned
    run: sh /etc/stoker/postgresql/cluster.sh clone
    timeout: 24h

  replica:
    <<: *server
    needs: []
    when: not vars.is_primary
    check: {run: sh /etc/stoker/postgresql/cluster.sh check-replica}

  # Whoever reads the module's step reads its last one, so this one is on every node.
  ready:
    check: {run: "pg_isready --quiet --port \"$PORT\""}
    user: postgres
    env: {PORT: "{{ params.port }}"}
    outputs:
      host: "{{ vars.primary.address }}"
      port: "{{ params.port }}"
      role: "{{ vars.role }}"
