#!/bin/sh -e
# shellcheck disable=SC2154
if [ "$deploy_action" = DELETE ]; then
  systemctl disable --now nginx
else
  command -v nginx || apt-get install -y nginx
  systemctl enable --now nginx
fi
