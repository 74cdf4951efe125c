name: mesos
description: Mesos masters, with ZooKeeper and Marathon, on machines that have those programs installed

params:
  cluster_name: {default: my-cluster, description: The name that Mesos shows}
  masters: {type: integer, default: 3, min: 1, description: How many masters there are}
  http_proxy: {default: ""}
  https_proxy: {default: ""}
  no_proxy: {default: ""}
  services:
    type: list
    default: [zookeeper, mesos-master, marathon]
    choices: [zookeeper, mesos-master, marathon]
    description: What to start, in order

groups:
  masters: {select: {role: master}, count: "{{ params.masters }}"}

steps:
  write-params:
    nodes: masters
    files:
      /etc/sysconfig/heat-params:
        mode: "0600"
        env:
          MESOS_MASTERS_IPS: "{{ groups.masters | map(attribute='address') | join(' ') }}"
          CLUSTER_NAME: "{{ params.cluster_name }}"
          QUORUM: "{{ groups.masters | length // 2 + 1 }}"
          HTTP_PROXY: "{{ params.http_proxy }}"
          HTTPS_PROXY: "{{ params.https_proxy }}"
          NO_PROXY: "{{ params.no_proxy }}"

  configure-master:
    nodes: masters
    needs: [write-params]
    files:
      /etc/zookeeper/conf/myid: {content: "{{ node.index + 1 }}\n"}
      /etc/zookeeper/conf/zoo.cfg: {template: zoo.cfg.j2}
    env: {ADDRESS: "{{ node.address }}"}
    script: configure-master.sh

  add-proxy:
    nodes: masters
    when: params.http_proxy or params.https_proxy or params.no_proxy
    files:
      /etc/default/proxy:
        env:
          http_proxy: "{{ params.http_proxy }}"
          https_proxy: "{{ params.https_proxy }}"
          no_proxy: "{{ params.no_proxy }}"
      /etc/profile.d/proxy.sh:
        content: |
          set -a
          . /etc/default/proxy
          set +a
      /etc/systemd/system/docker.service.d/proxy.conf:
        content: |
          [Service]
          EnvironmentFile=/etc/default/proxy
    run: |
      if systemctl is-active --quiet docker; then systemctl restart docker; fi

  start-services:
    nodes: masters
    needs: [configure-master]
    services: "{{ params.services }}"
    # ZooKeeper names its role only once it is part of a quorum.
    check:
      run: |
        #!/bin/bash
        exec 3<>/dev/tcp/127.0.0.1/2181 && echo srvr >&3 && grep '^Mode: ' <&3
      timeout: 2m

outputs:
  masters: "{{ groups.masters | map(attribute='address') | list }}"
  zookeeper: "zk://{{ groups.masters | map(attribute='address') | join(':2181,') }}:2181/mesos"
