description: |
  Fluentd that takes the loggers' lines, gives them a severity and a program's name, and stores them in Elasticsearch.

params:
  bind: {default: "{{ node.address }}", pattern: '[0-9a-fA-F.:]+', description: The address that it listens on}
  port: {type: integer, default: 24224, min: 1, max: 65535, description: The port that it listens on}
  shared_key: {default: null, secret: true, min: 1, description: A key that loggers must have}
  elasticsearch: {type: map, default: {}, keys: elasticsearch.yaml, description: The Elasticsearch that stores the lines}
  elasticsearch_password: {default: null, secret: true, description: The password of the Elasticsearch user}
  environment_label: {default: "", pattern: '[\w. -]*', description: A label that is added to every line}
  time_format: {default: "%Y-%m-%dT%H:%M:%S.%N%z", pattern: '[\w%:. /+-]+', description: The format of each line's Timestamp}
  kubernetes_url: {default: "", pattern: '|https?://[\w.:/\[\]-]+', description: "An API server to ask for pods' labels, such as a local `kubectl proxy`"}
  image: {default: "docker.io/fluent/fluentd-kubernetes-daemonset:v1.19.3-debian-elasticsearch8-1.1", pattern: '\w\S*', description: "The container's image, which must suit your Elasticsearch"}
  program: {default: null, pattern: /.+, description: "An installed Fluentd, such as /opt/fluent/bin/fluentd, to run in place of the container"}
  log_level: {default: info, choices: [trace, debug, info, warn, error], description: The level of Fluentd's own messages}
  monitor_port: {type: integer, default: 24221, min: 1, max: 65535, description: "The port of its monitoring endpoint, on loopback"}

files:
  /etc/stoker/fluentd-aggregator/fluent.conf: {template: fluent.conf.j2}
  /var/lib/fluentd-aggregator: {directory: true, mode: "0700"}

services:
  fluentd-aggregator:
    exec: "{{ [params.program, '--config', '/etc/stoker/fluentd-aggregator/fluent.conf'] if params.program else none }}"
    container:
      when: not params.program
      image: "{{ params.image }}"
      network: host
      volumes:
        - /etc/stoker/fluentd-aggregator:/fluentd/etc:ro,z
        - /var/lib/fluentd-aggregator:/var/lib/fluentd-aggregator:z
    env:
      NODE_NAME: "aggregator.{{ node.name }}"
      ENVIRONMENT_LABEL: "{{ params.environment_label }}"
      SHARED_KEY: "{{ params.shared_key }}"
      ELASTICSEARCH_PASSWORD: "{{ params.elasticsearch_password }}"

check: {http: "http://127.0.0.1:{{ params.monitor_port }}/api/plugins.json"}
