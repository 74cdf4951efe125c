name: shop
description: An application from an archive, twice on each node, behind haproxy with TLS

stages:
  staging: {select: {env: staging}}
  prod: {select: {env: prod}, params: {database: shop-database-prod, promote: manual}}

params:
  version: {pattern: '\w[\w.-]*', description: The release. The application must name it at /health}
  url: {description: "Where the nodes download the release: an archive with one folder, which holds the programs `shop` and `migrate`"}
  sha256: {description: The archive's digest}
  ports: {type: list, items: {type: integer}, default: [8001, 8002], description: Each web node runs an instance for each port}
  database: {default: shop-database-staging, description: The stack that shares the database's address and account}
  promote: {default: automatic, choices: [automatic, manual], description: Whether a release waits for `controller promote` after its canary}
  start_timeout: {default: 60s, description: How long an instance may take to become healthy}
  tls_certificate: {description: "The site's certificate, as PEM text"}
  tls_key: {secret: true, description: "The certificate's key, as PEM text"}

vars:
  release: "/opt/shop/{{ params.version }}"

groups:
  web: {select: {team: shop, role: web}}
  front: {select: {team: shop, balancer: public}}

steps:
  release:
    nodes: web
    users:
      shop: {system: true}
    files:
      "{{ vars.release }}": {url: "{{ params.url }}", sha256: "{{ params.sha256 }}", unpack: {strip: 1}}

  # It runs before the canary, and no rollback takes it back. So the previous release must work with the new schema.
  migrate:
    nodes: web
    needs: [release]
    once_per: "{{ params.version }}"
    user: shop
    env: &environment
      RELEASE: "{{ vars.release }}"
      PGHOST: "{{ stacks[params.database].outputs.host }}"
      PGPORT: "{{ stacks[params.database].outputs.port }}"
      PGUSER: "{{ stacks[params.database].outputs.user }}"
      PGPASSWORD: "{{ stacks[params.database].outputs.password }}"
      PGDATABASE: shop
    run: '"$RELEASE/migrate"'

  api:
    nodes: web
    needs: [migrate]
    services:
      "shop-{{ item }}":
        each: "{{ params.ports }}"
        exec: ["{{ vars.release }}/shop", --port, "{{ item }}"]
        user: shop
        env: *environment
    check:
      - each: "{{ params.ports }}"
        http: "http://127.0.0.1:{{ item }}/health"
        body: "{{ params.version }}"
        timeout: "{{ params.start_timeout }}"
    rollout: {canary: 1, promote: "{{ params.promote }}"}

  balancer:
    nodes: front
    use: haproxy
    with:
      backends: "{{ steps.api.nodes }}"
      backend_port: "{{ params.ports }}"
      monitor: http
      monitor_path: /health
      tls_certificate: "{{ params.tls_certificate }}"
      tls_key: "{{ params.tls_key }}"

outputs:
  url: "https://{{ steps.balancer.outputs.address[0] }}/"
