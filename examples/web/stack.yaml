name: web
description: nginx on several nodes, behind haproxy

params:
  version: {default: v1.0.0, description: What each server says that it is}
  servers: {type: integer, default: 2, min: 1}
  replace_after: {default: 1m, description: How long a server may be lost or unhealthy before a spare takes its place}

groups:
  web: {select: {role: web}, count: "{{ params.servers }}", replace_after: "{{ params.replace_after }}"}
  balancer: {select: {role: balancer}, count: 1}

steps:
  nginx:
    nodes: web
    packages: [nginx]
    files:
      /var/www/html/index.html: {content: "{{ node.address }}::{{ params.version }}\n"}
    services:
      nginx: {on_change: reload}
    check: {http: "http://127.0.0.1/"}

  balancer:
    nodes: balancer
    use: haproxy
    with: {backends: "{{ steps.nginx.nodes }}", monitor: http, monitor_interval: 1s}

outputs:
  url: "http://{{ steps.balancer.outputs.address[0] }}/"
  servers: "{{ steps.nginx.nodes | map(attribute='address') | list }}"
