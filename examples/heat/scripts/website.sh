#!/bin/sh -e
# shellcheck disable=SC2154
command -v nginx || apt-get install -y nginx
echo "$version from $(hostname)" >/var/www/html/index.html
systemctl enable nginx
systemctl restart nginx
