name: zookeeper
description: ZooKeeper on the machine that main.tf makes

params:
  image: {default: "docker.io/library/zookeeper:3.9", description: "Empty for the distribution's package"}

groups:
  zookeeper: {select: {role: zookeeper}, count: 1}

steps:
  engine:
    nodes: zookeeper
    when: params.image
    packages: ["{{ 'docker.io' if node.facts.package_manager == 'apt' else 'docker' }}"]
    services: [docker]

  ensemble:
    nodes: zookeeper
    use: zookeeper
    with: {image: "{{ params.image or none }}"}

outputs:
  connect: "{{ steps.ensemble.outputs.connect[0] }}"
