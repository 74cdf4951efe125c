description: |
  The settings of a Mesos master, with its ZooKeeper and Marathon.
  It installs and starts nothing: follow it with `start-services`.

params:
  masters: {type: hosts, default: "{{ peers }}", min: 1, description: All the masters. A majority of them is the quorum}
  cluster_name: {default: my-cluster, pattern: .+, description: The name that Mesos shows}
  work_dir: {default: /var/lib/mesos, pattern: /.+, description: Where the master keeps its replicated log}
  zookeeper: {default: "", pattern: '\S*', description: "A ZooKeeper ensemble of its own, as `host:port,…`. Without one, the masters form it"}

files:
  /etc/zookeeper/conf/zoo.cfg: {template: zoo.cfg.j2, when: not params.zookeeper}
  /etc/zookeeper/conf/myid: {template: myid.j2, when: not params.zookeeper}

  /etc/mesos/zk: &mesos
    content: "zk://{{ params.zookeeper or params.masters | join(':2181,', attribute='host') ~ ':2181' }}/mesos\n"
  /etc/mesos-master/ip: &address {content: "{{ node.address }}\n"}
  /etc/mesos-master/hostname: *address
  /etc/mesos-master/quorum: {content: "{{ params.masters | length // 2 + 1 }}\n"}
  /etc/mesos-master/cluster: {content: "{{ params.cluster_name }}\n"}
  /etc/mesos-master/work_dir: {content: "{{ params.work_dir }}\n"}

  # Marathon up to 1.4 reads these.
  /etc/marathon/conf/master: *mesos
  /etc/marathon/conf/zk:
    content: "zk://{{ params.zookeeper or params.masters | join(':2181,', attribute='host') ~ ':2181' }}/marathon\n"
  /etc/marathon/conf/hostname: *address
  # From 1.5 it reads only this.
  /etc/default/marathon:
    marker: configure-master
    block: |
      {% set ensemble = params.zookeeper or params.masters | join(':2181,', attribute='host') ~ ':2181' -%}
      MARATHON_MASTER="zk://{{ ensemble }}/mesos"
      MARATHON_ZK="zk://{{ ensemble }}/marathon"
      MARATHON_HOSTNAME="{{ node.address }}"

  # The host's name must resolve to an address that the other masters can reach.
  /etc/stoker/hosts.sh: {template: hosts.sh}
  /etc/systemd/system/stoker-hosts.service:
    content: |
      # Written by Stoker, which overwrites changes.
      [Unit]
      Description=Point this host's name at its address in /etc/hosts
      # With `manage_etc_hosts`, cloud-init rewrites that file at each boot. Its unit has had both of these names.
      After=cloud-init.service cloud-init-network.service
      Before=zookeeper.service mesos-master.service marathon.service

      [Service]
      Type=oneshot
      ExecStart=/bin/sh /etc/stoker/hosts.sh {{ node.address }}
  # A link, and not one of `services`, whose restart at each change would count as a disruption.
  /etc/systemd/system/multi-user.target.wants/stoker-hosts.service: {link: ../stoker-hosts.service}

env: {ADDRESS: "{{ node.address }}"}
run: sh /etc/stoker/hosts.sh "$ADDRESS"
undo: sh /etc/stoker/hosts.sh

outputs:
  zookeeper: "{{ params.zookeeper or params.masters | join(':2181,', attribute='host') ~ ':2181' }}"
