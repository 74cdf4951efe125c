name: zookeeper
description: A ZooKeeper ensemble that only its clients can reach, unless there is one already

params:
  connect: {default: "", description: "An ensemble that exists already, as `host:port,…`"}
  servers: {type: integer, default: 3, min: 1}
  image: {default: null, description: "Such as docker.io/library/zookeeper:3.9. Without one, the package is used"}
  max_client_connections: {type: integer, default: 60, description: From one address}
  replace_after: {default: 5m, description: How long a server may be lost or unhealthy before a spare takes its place}

groups:
  servers:
    select: {role: zookeeper}
    count: "{{ 0 if params.connect else params.servers }}"
    grow: 1
    replace_after: "{{ params.replace_after }}"
  clients: {select: {zookeeper: client}, optional: true}

steps:
  firewall:
    nodes: servers
    use: firewall
    with:
      allow:
        - {ports: [2181], from: ["{{ groups.clients }}", "{{ groups.servers }}"]}
        - {ports: [2888, 3888], from: "{{ groups.servers }}"}

  zookeeper:
    nodes: servers
    use: zookeeper
    with:
      image: "{{ params.image }}"
      settings: {maxClientCnxns: "{{ params.max_client_connections }}"}

outputs:
  connect: "{{ params.connect or steps.zookeeper.outputs.connect[0] }}"
