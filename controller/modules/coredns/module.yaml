description: |
  CoreDNS on a node: a cache with records of your own and, given a kubeconfig, a cluster's services.
  It does not change the node's own resolver.

params:
  bind: {type: hosts, default: 127.0.0.1, min: 1, description: "The addresses that it answers on. To serve other nodes, give \"{{ node.address }}\""}
  port: &port {type: integer, default: 53, min: 1, max: 65535, description: The port that it answers on}
  upstreams: {type: list, default: [/etc/resolv.conf], items: {pattern: '[\w./:\[\]-]+'}, description: "Resolvers, or a file that lists them, for all other names"}
  records: {type: map, default: {}, items: {type: hosts}, description: "Names, each with its nodes or addresses"}
  kubeconfig: {default: "", pattern: '|/[\w./-]+', description: "The path of a kubeconfig on the node, with its certificates inside it"}
  cluster_domain: {default: cluster.local, pattern: '[a-z0-9.-]+', description: The domain of the cluster's services}
  cache: {type: integer, default: 30, min: 1, description: "How long an answer is kept at most, in seconds"}
  health_port: {<<: *port, default: 8054, description: "The port of its liveness endpoint, on loopback"}
  ready_port: {<<: *port, default: 8181, description: "The port of its readiness endpoint, on loopback"}
  metrics_port: {<<: *port, default: 9153, description: The port of its Prometheus metrics}
  image: {default: "docker.io/coredns/coredns:1.14.7", pattern: '\w\S*', description: The container's image}
  program: {default: null, pattern: /.+, description: An installed CoreDNS to run in place of the container}

files:
  /etc/stoker/coredns/Corefile: {template: Corefile.j2}

services:
  coredns:
    exec: "{{ [params.program, '-conf', '/etc/stoker/coredns/Corefile'] if params.program else none }}"
    container:
      when: not params.program
      image: "{{ params.image }}"
      args: [-conf, /etc/coredns/Corefile]
      network: host
      volumes:
        - /etc/stoker/coredns:/etc/coredns:ro,z
        - "{{ params.kubeconfig ~ ':/kubeconfig:ro' if params.kubeconfig else none }}"
      # A kubeconfig has other readers, so it must keep its SELinux label.
      options: ["{{ '--security-opt=label=disable' if params.kubeconfig else none }}"]
    # Only root can read a kubeconfig. Without one, it needs no more than its port.
    user: "{{ 0 if params.kubeconfig else none }}"
    unit: "{{ {'Service': {'DynamicUser': 'yes', 'AmbientCapabilities': 'CAP_NET_BIND_SERVICE'} } if params.program and not params.kubeconfig else none }}"

check: {http: "http://127.0.0.1:{{ params.ready_port }}/ready"}
