name: shop-database
description: PostgreSQL with a replica, and an account that the shop's application may read

stages:
  staging: {select: {env: staging}}
  prod: {select: {env: prod}, params: {shared_with: prod}}

params:
  postgresql_version: {type: integer, default: 15, description: Debian 12 has 15}
  networks: {type: list, min: 1, description: "The networks that may connect, such as 10.1.0.0/16"}
  shared_with: {default: staging, description: The label `env` of the nodes whose stacks may read the account}
  account: {default: a, choices: [a, b], description: The account that the application uses. Rotate only the other one's password}
  password_a: {secret: true, generate: true}
  password_b: {secret: true, generate: true}
  owner_password: {secret: true, generate: true}
  replication_password: {secret: true, generate: true}

groups:
  primary: {select: {team: data, database: primary}, count: 1}
  replicas: {select: {team: data, database: replica}, optional: true}

steps:
  database:
    nodes: [primary, replicas]
    use: postgresql
    with:
      version: "{{ params.postgresql_version }}"
      primary: "{{ groups.primary }}"
      replication_password: "{{ params.replication_password }}"
      users:
        shop: "{{ params.owner_password }}"
        shop_a: "{{ params.password_a }}"
        shop_b: "{{ params.password_b }}"
      databases: {shop: {owner: shop}}
      access:
        - {from: "{{ params.networks }}", users: [shop_a, shop_b], databases: [shop]}

  # Both accounts act as the owner, so each can use the tables that the other has made.
  roles:
    nodes: primary
    needs: [database]
    user: postgres
    run: |
      psql --no-psqlrc --set ON_ERROR_STOP=1 <<'SQL'
      GRANT shop TO shop_a, shop_b;
      ALTER ROLE shop_a SET role = shop;
      ALTER ROLE shop_b SET role = shop;
      SQL

outputs:
  host:
    value: "{{ steps.database.outputs.host[0] }}"
    share: &application {team: shop, env: "{{ params.shared_with }}"}
  port: {value: "{{ steps.database.outputs.port[0] }}", share: *application}
  user: {value: "shop_{{ params.account }}", share: *application}
  password: {value: "{{ params.password_a if params.account == 'a' else params.password_b }}", share: *application}
