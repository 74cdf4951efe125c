description: |
  REX-Ray's configuration for OpenStack Cinder volumes, in the form of version 0.11.
  REX-Ray must be on the node already.

params:
  auth_url: {pattern: 'https?://\S+', description: Keystone's URL}
  username: {min: 1, description: The OpenStack user}
  password: {secret: true, min: 1, description: That user's password}
  tenant_name: {min: 1, description: The project that has the volumes}
  region_name: {default: "", description: "The region, if there are several"}
  domain_name: {default: "", description: The user's domain. It is written only for Keystone v3}
  availability_zone: {default: nova, description: Where new volumes are made}
  preempt: {type: boolean, default: false, description: Whether a node may take a volume that another has attached}
  start: {type: boolean, default: true, description: "Whether to run rexray.service, and restart it on a change"}

files:
  /etc/rexray/config.yml: {template: config.yml.j2}

services:
  rexray: {when: params.start}
