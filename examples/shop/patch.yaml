name: shop-patch
description: A job for `controller run`. It upgrades packages on the web nodes, and reboots them one by one

stages:
  staging: {select: {env: staging}}
  prod: {select: {env: prod}}

params:
  packages: {type: list, default: [openssl, libc6], description: The packages to upgrade}

groups:
  web: {select: {team: shop, role: web}}

steps:
  patch:
    nodes: web
    packages:
      "{{ item }}": {each: "{{ params.packages }}", state: latest}
    reboot: true
    rollout: {batch: 1}
