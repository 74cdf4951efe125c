description: |
  An HTTP and HTTPS proxy for Docker or podman, the package manager and login shells.
  With none set it does nothing. Docker is restarted only if it runs with other settings.

params:
  http_proxy: &proxy
    default: ""
    pattern: '|(https?|socks5h?)://[^\s"''\\`$]+'
    description: The proxy's URL, with any password percent-encoded. Give it from a secret parameter if it has one
  https_proxy: *proxy
  no_proxy:
    default: ""
    pattern: '[\w.,:/*\[\] -]*'
    description: Hosts and domains to reach directly, separated by commas. apt takes only the whole host names among them

when: params.http_proxy or params.https_proxy or params.no_proxy

files:
  /etc/stoker/proxy.env:
    env:
      http_proxy: "{{ params.http_proxy or none }}"
      HTTP_PROXY: "{{ params.http_proxy or none }}"
      https_proxy: "{{ params.https_proxy or none }}"
      HTTPS_PROXY: "{{ params.https_proxy or none }}"
      no_proxy: "{{ params.no_proxy or none }}"
      NO_PROXY: "{{ params.no_proxy or none }}"
  /etc/profile.d/stoker-proxy.sh:
    content: |
      # Written by Stoker. Only root can read the settings if they hold a secret.
      if [ -r /etc/stoker/proxy.env ]; then
        set -a
        . /etc/stoker/proxy.env
        set +a
      fi
  /etc/systemd/system/docker.service.d/stoker-proxy.conf:
    content: |
      [Service]
      EnvironmentFile=/etc/stoker/proxy.env
  /etc/apt/apt.conf.d/95stoker-proxy: {template: apt.conf.j2, when: node.facts.package_manager == 'apt'}
  /etc/containers/containers.conf.d/stoker-proxy.conf:
    content: |
      # Written by Stoker, which overwrites changes.
      [containers]
      # Otherwise every container would get the engine's proxy, with its password.
      http_proxy = false

  # podman and dnf fail for a user who cannot read their settings, so these hold no secret. A secret proxy reaches both
  # through their environment: from the agent, from root's login shell, and in the units below.
  /etc/containers/containers.conf.d/stoker-proxy-engine.conf: {template: podman.conf.j2, when: not secret_params}
  /etc/dnf/dnf.conf:
    when: >-
      node.facts.package_manager == 'dnf' and (params.https_proxy or params.http_proxy)
      and 'https_proxy' not in secret_params and 'http_proxy' not in secret_params
    marker: add-proxy
    block: "proxy={{ params.https_proxy or params.http_proxy }}"
  # For every unit whose name begins so, such as dnf-makecache and dnf5-automatic.
  /etc/systemd/system/dnf-.service.d/stoker-proxy.conf: &dnf_units
    when: node.facts.package_manager == 'dnf' and secret_params
    content: |
      [Service]
      EnvironmentFile=/etc/stoker/proxy.env
  /etc/systemd/system/dnf5-.service.d/stoker-proxy.conf: *dnf_units

env: {WANTED: "{{ params.http_proxy }} {{ params.https_proxy }} {{ params.no_proxy }}"}
run: |
  state=$(systemctl show --value --property ActiveState docker.service) || exit
  [ "$state" = active ] || exit 0
  running_with() { tr '\0' '\n' <"/proc/$(systemctl show --value --property MainPID docker.service)/environ" | sed -n "s/^$1=//p"; }
  if [ "$(running_with HTTP_PROXY) $(running_with HTTPS_PROXY) $(running_with NO_PROXY)" != "$WANTED" ]; then
    echo "restarting Docker with the new proxy settings"
    # Stoker's containers are restarted with it, in order. They would otherwise count as crashed.
    units=$(docker ps --format '{{.Label "stoker.unit"}}' 2>/dev/null || true)
    systemctl restart $(systemctl list-units --plain --no-legend --state=active docker.service $units | cut -d' ' -f1)
  fi
undo: |
  state=$(systemctl show --value --property ActiveState docker.service) || exit
  [ "$state" = active ] || exit 0
  rm -f /etc/systemd/system/docker.service.d/stoker-proxy.conf
  systemctl daemon-reload
  units=$(docker ps --format '{{.Label "stoker.unit"}}' 2>/dev/null || true)
  systemctl restart $(systemctl list-units --plain --no-legend --state=active docker.service $units | cut -d' ' -f1)

# Restarting Docker restarts its containers, the first time too.
rollout: {first: true}
