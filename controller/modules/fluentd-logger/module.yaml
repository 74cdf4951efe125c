description: |
  Fluentd on a node: container logs, the Kubernetes log and the journal, forwarded to aggregators.
  Lines wait in a buffer on disk until they have been acknowledged.

params:
  aggregator: {type: hosts, min: 1, description: "The aggregators, which share the load"}
  port: {type: integer, default: 24224, min: 1, max: 65535, description: The aggregators' port}
  shared_key: {default: null, secret: true, min: 1, description: "The aggregators' key, if they have one"}
  sources: {type: map, default: {}, keys: sources.yaml, description: What to read}
  forwarding: {type: map, default: {}, keys: forwarding.yaml, description: How lines are sent}
  image: {default: "docker.io/fluent/fluentd-kubernetes-daemonset:v1.19.3-debian-forward-1.1", pattern: '\w\S*', description: The container's image}
  program: {default: null, pattern: /.+, description: "An installed Fluentd, such as /opt/fluent/bin/fluentd, to run in place of the container"}
  log_level: {default: info, choices: [trace, debug, info, warn, error], description: The level of Fluentd's own messages}
  monitor_port: {type: integer, default: 24220, min: 1, max: 65535, description: "The port of its monitoring endpoint, on loopback"}

files:
  /etc/stoker/fluentd-logger/fluent.conf: {template: fluent.conf.j2}
  /var/lib/fluentd-logger: {directory: true, mode: "0700"}

services:
  fluentd-logger:
    exec: "{{ [params.program, '--config', '/etc/stoker/fluentd-logger/fluent.conf'] if params.program else none }}"
    container:
      when: not params.program
      image: "{{ params.image }}"
      network: host
      # SELinux lets no confined container read the node's logs.
      options: [--security-opt=label=disable]
      volumes:
        - /etc/stoker/fluentd-logger:/fluentd/etc:ro
        - /var/lib/fluentd-logger:/var/lib/fluentd-logger
        - /var/log:/var/log:ro
        - "{{ '/var/lib/docker/containers:/var/lib/docker/containers:ro' if params.sources.container_format == 'json' else none }}"
        - "{{ [params.sources.journal_path, params.sources.journal_path, 'ro'] | join(':') if params.sources.journal_units and not params.sources.journal_path.startswith('/var/log/') else none }}"
    env:
      NODE_NAME: "{{ node.name }}"
      SHARED_KEY: "{{ params.shared_key }}"

check: {http: "http://127.0.0.1:{{ params.monitor_port }}/api/plugins.json"}
