name: kubernetes-node
description: Networking, logs and metrics on the nodes of a Kubernetes cluster that keeps Calico's data in etcd

params:
  etcd_tls: {type: boolean, default: true, description: Whether etcd wants the client certificate in /var/lib/etcd}
  elasticsearch: {description: The host that logs are stored on}
  environment: {default: production, description: A label on every log line and metric}

groups:
  masters: {select: {role: master}}
  workers: {select: {role: worker}, optional: true}
  logs: {select: {role: logs}}

steps:
  calico:
    nodes: [masters, workers]
    use: calico-node
    with:
      etcd: &etcd {members: "{{ groups.masters }}", tls: "{{ params.etcd_tls }}"}
      policy: true
      prometheus_port: 9091

  aggregator:
    nodes: logs
    use: fluentd-aggregator
    with:
      elasticsearch: {host: "{{ params.elasticsearch }}"}
      environment_label: "{{ params.environment }}"

  logger:
    nodes: [masters, workers]
    use: fluentd-logger
    with: {aggregator: "{{ groups.logs }}"}

  metrics:
    nodes: [masters, workers, logs]
    use: telegraf
    with:
      global_tags: {environment: "{{ params.environment }}"}

  # Fluentd and Telegraf can run as pods too: give them here, in place of their steps above.
  addons:
    nodes: masters
    use: kube-addons
    with:
      calico: {etcd: *etcd}
      coredns: {}
