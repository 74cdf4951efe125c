#!/bin/sh
# Writes the settings of Mesos and Marathon, which read one value from each file.
set -eu
# shellcheck source=/dev/null
. /etc/sysconfig/heat-params

ensemble=
for master in $MESOS_MASTERS_IPS; do
  ensemble="${ensemble:+$ensemble,}$master:2181"
done

setting() {
  mkdir -p "${1%/*}"
  printf '%s\n' "$2" >"$1"
}

setting /etc/mesos/zk "zk://$ensemble/mesos"
setting /etc/mesos-master/ip "$ADDRESS"
setting /etc/mesos-master/hostname "$ADDRESS"
setting /etc/mesos-master/quorum "$QUORUM"
setting /etc/mesos-master/cluster "$CLUSTER_NAME"
setting /etc/marathon/conf/master "zk://$ensemble/mesos"
setting /etc/marathon/conf/zk "zk://$ensemble/marathon"
setting /etc/marathon/conf/hostname "$ADDRESS"
