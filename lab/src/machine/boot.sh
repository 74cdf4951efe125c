#!/bin/sh
# Powers one machine, in a mount namespace of its own, until it is switched off.
# Usage: boot.sh NAME FOLDER IMAGE CGROUPS NSPAWN_OPTION...
set -eu
name=$1 folder=$2 image=$3 cgroups=$4
shift 4

# Joining fails once the lab has been removed, so a machine cannot start after that.
for cgroup in $cgroups; do
  echo 0 >"$cgroup/boot/cgroup.procs"
done

mount -t overlay -o "lowerdir=$image,upperdir=$folder/disk,workdir=$folder/work" overlay "$folder/root"
mkdir -p /run/systemd/nspawn
mount -t tmpfs tmpfs /run/systemd/nspawn

# The host may have no systemd to give nspawn a control group, so it stays in the one made here.
power_on() {
  for cgroup in $cgroups; do
    if [ -d "$cgroup/$name" ]; then find "$cgroup/$name" -depth -type d -exec rmdir {} +; fi
    mkdir "$cgroup/$name"
    echo 0 >"$cgroup/$name/cgroup.procs"
  done
  export SYSTEMD_NSPAWN_LOCK=0
  # The machine has a network namespace of its own, so it may set the sysctls below `net`. The others are the host's.
  export SYSTEMD_NSPAWN_API_VFS_WRITABLE=network
  exec setsid systemd-nspawn --boot --quiet --register=no --keep-unit --console=pipe \
    --resolv-conf=off --link-journal=no --machine="$name" --directory="$folder/root" "$@"
}

# 133 is how nspawn says that the machine asked for a reboot.
status=133
while [ "$status" -eq 133 ]; do
  power_on "$@" &
  echo $! >"$folder/nspawn.pid"
  status=0
  wait $! || status=$?
done
