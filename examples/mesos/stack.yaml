name: mesos
description: |
  A Mesos cluster, on machines that have Mesos, Marathon and ZooKeeper installed.
  Workers and a balancer are optional: they are whichever nodes have that role.

params:
  cluster_name: {default: my-cluster, description: The name that Mesos shows}
  masters: {type: integer, default: 3, min: 1, description: How many masters there are}
  services:
    type: list
    default: [zookeeper, mesos-master, marathon]
    description: What the masters start, in order
  worker_services: {type: list, default: [docker, mesos-slave], description: "What the workers start, in order"}
  http_proxy: {default: "", secret: true}
  https_proxy: {default: "", secret: true}
  no_proxy: {default: ""}
  executor_registration_timeout: {default: 5mins}
  isolation: {type: list, default: []}
  image_providers: {type: list, default: []}
  executor_environment: {type: map, default: {}}
  openstack: {type: map, default: null, description: "To give the workers Cinder volumes: auth_url, username, tenant_name and domain_name"}
  openstack_password: {default: null, secret: true}

groups:
  masters: {select: {role: master}, count: "{{ params.masters }}"}
  workers: {select: {role: worker}, optional: true}
  balancer: {select: {role: balancer}, optional: true}

steps:
  firewall:
    nodes: [masters, workers, balancer]
    use: firewall
    with:
      allow:
        - {from: ["{{ groups.masters }}", "{{ groups.workers }}", "{{ groups.balancer }}"]}
        - {ports: [5050, 8080], from: "{{ [] if node.labels.role == 'worker' else ['0.0.0.0/0', '::/0'] }}"}

  write-params:
    nodes: [masters, workers]
    use: write-params
    with:
      values:
        MESOS_MASTERS_IPS: "{{ groups.masters | join(' ', attribute='address') }}"
        CLUSTER_NAME: "{{ params.cluster_name }}"
        QUORUM: "{{ groups.masters | length // 2 + 1 }}"
        HTTP_PROXY: "{{ params.http_proxy }}"
        HTTPS_PROXY: "{{ params.https_proxy }}"
        NO_PROXY: "{{ params.no_proxy }}"

  configure-master:
    nodes: masters
    use: configure-master
    with: {cluster_name: "{{ params.cluster_name }}"}

  configure-worker:
    nodes: workers
    use: configure-worker
    with:
      masters: "{{ groups.masters }}"
      executor_registration_timeout: "{{ params.executor_registration_timeout }}"
      isolation: "{{ params.isolation }}"
      image_providers: "{{ params.image_providers }}"
      executor_environment: "{{ params.executor_environment }}"

  add-proxy:
    nodes: [masters, workers, balancer]
    use: add-proxy
    with: {http_proxy: "{{ params.http_proxy }}", https_proxy: "{{ params.https_proxy }}", no_proxy: "{{ params.no_proxy }}"}

  volumes:
    nodes: workers
    when: params.openstack
    use: rexray
    with: "{{ dict(params.openstack, password=params.openstack_password) }}"

  start-services:
    nodes: masters
    needs: [configure-master]
    use: start-services
    with: {services: "{{ params.services }}"}
    # ZooKeeper names its role only once it is part of a quorum. While it starts, it may leave a connection unanswered.
    check:
      run: |
        #!/bin/bash
        exec 3<>/dev/tcp/127.0.0.1/2181 && echo srvr >&3 && timeout 5 grep '^Mode: ' <&3
      timeout: 2m

  start-workers:
    nodes: workers
    needs: [configure-worker]
    use: start-services
    with: {services: "{{ params.worker_services }}"}

  balancer:
    nodes: balancer
    use: haproxy
    with: {backends: "{{ steps['start-services'].nodes }}", port: 8080, monitor_interval: 5s, monitor_retries: 5}

outputs:
  api_address: "{{ (groups.balancer or groups.masters)[0].address }}"
  mesos_master: "{{ groups.masters | map(attribute='address') | list }}"
  mesos_slaves: "{{ groups.workers | map(attribute='address') | list }}"
  # A node has one address here, where a cloud gives it a private and a floating one.
  mesos_master_private: "{{ groups.masters | map(attribute='address') | list }}"
  mesos_slave_private: "{{ groups.workers | map(attribute='address') | list }}"
