description: |
  A ZooKeeper ensemble of the step's nodes, from a package or a container.
  The step succeeds on a node once its server is part of a quorum. Removing it leaves the data.

params:
  connect: {default: "", pattern: '\S*', description: "An ensemble that exists already, as `host:port,…`. If it is given, the step is skipped"}
  members: {type: hosts, default: "{{ peers }}", description: The servers. Each one's id is its index plus one}
  client_port: {type: integer, default: 2181, min: 1, max: 65535, description: The port at which clients connect}
  data_dir: {default: /var/lib/zookeeper, pattern: '/[\w./-]+', description: Where the data is on the node. It must be writable by the server's user}
  image: {default: null, pattern: '\w\S*', description: "An image laid out like the official one, such as docker.io/library/zookeeper:3.9. Without one, the package is used"}
  package: {default: zookeeperd, description: The package that has the server and a unit called zookeeper}
  config_dir: {default: /etc/zookeeper/conf, pattern: '/[\w./-]+', description: Where zoo.cfg is on the node}
  settings: {type: map, default: {}, items: {pattern: '.*'}, description: Further lines of zoo.cfg}

when: not params.connect

packages: ["{{ none if params.image else params.package }}"]

files:
  "{{ params.config_dir }}/zoo.cfg": {template: zoo.cfg.j2}
  "{{ params.data_dir }}/myid": {template: myid.j2}

services:
  zookeeper:
    container:
      when: params.image
      image: "{{ params.image }}"
      network: host
      volumes: ["{{ params.config_dir }}/zoo.cfg:/conf/zoo.cfg:z", "{{ params.data_dir }}:/data:z"]

env: {PORT: "{{ params.client_port }}"}
check:
  # A server names its mode only once it is part of a quorum, or alone by design.
  run: |
    #!/bin/bash
    # While it starts, ZooKeeper may leave a connection unanswered.
    exec 3<>"/dev/tcp/127.0.0.1/$PORT" && echo srvr >&3 && timeout 5 grep '^Mode: ' <&3
  timeout: 2m

outputs:
  connect: "{{ params.connect or params.members | join(':' ~ params.client_port ~ ',', attribute='host') ~ ':' ~ params.client_port }}"
