description: |
  Telegraf on a node: its processors, disks, kernel, memory and processes, as metrics for Prometheus.

params:
  global_tags: {type: map, default: {}, items: {}, description: Tags that are added to every metric}
  agent: {type: map, default: {}, keys: agent.yaml, description: How metrics are collected}
  bind: {type: hosts, default: "{{ node.address }}", min: 1, max: 1, description: The address that it listens on}
  port: {type: integer, default: 9126, min: 1, max: 65535, description: The port of its Prometheus metrics}
  image: {default: "docker.io/library/telegraf:1.39", pattern: '\w\S*', description: The container's image}
  program: {default: null, pattern: /.+, description: "An installed Telegraf, such as /usr/bin/telegraf, to run in place of the container"}

files:
  /etc/stoker/telegraf/telegraf.conf: {template: telegraf.conf.j2}

services:
  telegraf:
    exec: "{{ [params.program, '--config', '/etc/stoker/telegraf/telegraf.conf'] if params.program else none }}"
    container:
      when: not params.program
      image: "{{ params.image }}"
      network: host
      # SELinux lets no confined container read the node's disks and processes.
      options: [--security-opt=label=disable]
      volumes: ["/etc/stoker/telegraf:/etc/telegraf:ro", "/:/hostfs:ro"]
    unit: "{{ {'Service': {'DynamicUser': 'yes'} } if params.program else none }}"
    env:
      NODE_NAME: "{{ node.name }}"
      HOST_MOUNT_PREFIX: "{{ none if params.program else '/hostfs' }}"
      HOST_ETC: "{{ none if params.program else '/hostfs/etc' }}"
      HOST_PROC: "{{ none if params.program else '/hostfs/proc' }}"
      HOST_SYS: "{{ none if params.program else '/hostfs/sys' }}"

check: {http: "http://{{ params.bind[0].host }}:{{ params.port }}/metrics"}
