description: |
  A load balancer: round robin over some nodes, with a TCP or HTTP monitor. It can terminate TLS.
  It is reloaded, without dropping a connection, when they change. If they come from a step, each is taken out of traffic
  before it is restarted, rebooted or removed. The output `address` includes the port.

params:
  backends: &backends {type: hosts, description: "Usually \"{{ steps.STEP.nodes }}\": the nodes where a step has succeeded"}
  port: {type: integer, default: null, min: 1, max: 65535, description: "The port that it listens on. Without one, it listens on 80, or on 443 with TLS"}
  backend_port: &backend_port {type: list, items: {type: integer, min: 1, max: 65535}, default: null, min: 1, description: "The backends' port, or a list of ports that each backend serves. Without it, they use `port`"}
  tls_certificate: {default: null, description: "The certificate as PEM text, followed by any intermediate ones. With it, `port` takes only TLS"}
  tls_key: {default: null, secret: true, description: "The certificate's private key as PEM text, without a passphrase"}
  bind: &bind {default: 0.0.0.0, pattern: '[0-9a-fA-F.:]+', description: The address that it listens on}
  clients: &clients {type: list, default: [], items: {pattern: '[0-9a-fA-F.:]+(/[0-9]{1,3})?'}, description: "The addresses or ranges that may connect. Without any, all may"}
  mode: &mode {default: http, choices: [http, tcp], description: Whether it balances requests or connections}
  balance: &balance {default: roundrobin, choices: [roundrobin, leastconn, source], description: "How it picks a backend: in turn, by the fewest connections, or by the client's address"}
  monitor: &monitor {default: tcp, choices: [tcp, http], description: "How a backend is tested: by connecting, or by a request"}
  monitor_path: &monitor_path {default: /, pattern: '/[\w./?=&%-]*', description: What an HTTP monitor asks for}
  monitor_interval: &duration {default: 2s, pattern: '[0-9]+(ms|s|m|h)', description: The time between tests of a backend}
  monitor_timeout: &monitor_timeout {<<: *duration, default: 5s, description: How long a backend has to answer a test}
  monitor_retries: &monitor_retries {type: integer, default: 3, min: 1, description: How many failed tests take a backend out}
  idle_timeout: &idle_timeout {<<: *duration, default: 60s, description: How long a connection may be silent}
  listeners:
    type: list
    default: []
    description: Further ports to listen on, each with backends and settings of its own, and without TLS
    items:
      type: map
      keys:
        port: {type: integer, min: 1, max: 65535, description: The port that it listens on}
        backends: *backends
        backend_port: *backend_port
        bind: *bind
        clients: *clients
        mode: *mode
        balance: *balance
        monitor: *monitor
        monitor_path: *monitor_path
        monitor_interval: *duration
        monitor_timeout: *monitor_timeout
        monitor_retries: *monitor_retries
        idle_timeout: *idle_timeout

vars:
  port: "{{ params.port or (80 if params.tls_certificate is none else 443) }}"
  # The message would be hidden in a template that also reads the key.
  certificate: "{{ params.tls_certificate or fail('TLS needs `tls_certificate`') }}"
  backend_ports: "{{ (params.backend_port or [vars.port]) | unique | list }}"
  # haproxy takes a server's port from its saved state, so a single port has a file of its own. With several ports,
  # each server has its port in its name. Debian's SELinux policy lets haproxy read nothing below /var/lib.
  state: "/etc/haproxy/stoker-{{ vars.backend_ports[0] if vars.backend_ports | length == 1 else 'ports' }}.state"

packages: [haproxy, socat, "{{ 'iproute2' if node.facts.package_manager == 'apt' else 'iproute' }}"]

files:
  /etc/haproxy/haproxy.cfg: {template: haproxy.cfg.j2}
  /etc/stoker/haproxy-traffic.sh: {template: traffic.sh}
  /etc/haproxy/stoker.pem:
    when: params.tls_certificate is not none or params.tls_key is not none
    content: |
      {{ vars.certificate | trim }}
      {{ (params.tls_key or fail('TLS needs `tls_key`')) | trim }}
    mode: "0600"
    owner: root

# It also loads the certificate, and compares it with the key.
validate: haproxy -c -f /etc/haproxy/haproxy.cfg

# SELinux confines haproxy to a few well-known ports. The first boolean is the RPM family's, and the others are Debian's.
unless: |
  ! getsebool -a 2>/dev/null | grep -Eq '^haproxy_(connect_any|(bind|connect)_all_tcp_ports) --> off'
run: |
  setsebool -P $(getsebool -a | sed -En 's/^(haproxy_(connect_any|(bind|connect)_all_tcp_ports)) --> off/\1=on/p')

services:
  haproxy: {on_change: reload}

env:
  STATE: "{{ vars.state }}"
traffic:
  drain: sh /etc/stoker/haproxy-traffic.sh drain
  resume: sh /etc/stoker/haproxy-traffic.sh resume
# So that a later stack on this node does not begin with this one's drained servers.
drain: test "$STOKER_DRAIN_REASON" != removal || rm -f /etc/haproxy/stoker-*.state

check:
  - tcp: "{{ {'0.0.0.0': '127.0.0.1', '::': '[::1]'}.get(params.bind, '[' ~ params.bind ~ ']' if ':' in params.bind else params.bind) }}:{{ vars.port }}"
  - run: |
      wanted=$(awk '$1 == "description" { print $2 }' /etc/haproxy/haproxy.cfg)
      echo show info | socat -t 5 - UNIX-CONNECT:/run/haproxy-stoker.sock | grep -qx "description: $wanted" && exit
      echo "haproxy still runs with an earlier configuration; see journalctl -u haproxy, as for a port that is taken"
      exit 1

outputs:
  address: "{{ '[' ~ node.address ~ ']' if ':' in node.address else node.address }}:{{ vars.port }}"
