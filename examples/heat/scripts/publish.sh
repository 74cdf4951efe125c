#!/bin/sh -e
# shellcheck disable=SC2154
if [ "$deploy_action" = DELETE ]; then
  rm -f "/var/www/html/$path"
else
  mkdir -p /var/www/html
  printf '%s\n' "$settings" >"/var/www/html/$path"
fi
