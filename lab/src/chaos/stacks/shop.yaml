name: shop
params:
  version: {}
  schema: {description: Several versions in a row have the same}
  status: {default: "0", description: What the last script exits with}
  reboot: {type: boolean, default: false}
  promote: {default: automatic}
groups:
  web: {select: {role: web}}
  front: {select: {role: front}}
steps:
  prepare:
    nodes: web
    retries: 1
    env: {VALUE: "{{ params.version }}", STATUS: "0"}
    script: note.sh
  migrate:
    nodes: web
    once_per: "{{ params.schema }}"
    env: {VALUE: "{{ params.schema }}", STATUS: "0"}
    script: note.sh
  serve:
    nodes: web
    needs: migrate
    env: {VALUE: "{{ params.version }}", STATUS: "{{ params.status }}"}
    files:
      /srv/server.py: {source: server.py}
    script: note.sh
    reboot: "{{ params.reboot }}"
    services:
      web: {exec: [python3, /srv/server.py, "{{ params.version }}"]}
    check: {http: "http://127.0.0.1:8080/"}
    settle: 300ms
    rollout: {promote: "{{ params.promote }}"}
  balancer:
    nodes: front
    use: haproxy
    with: {backends: "{{ steps.serve.nodes }}", backend_port: 8080}
    settle: 300ms
