description: |
  Security groups, in an nftables table of its own: what is not opened here is dropped.
  It lasts through a reboot and a flush, and the node takes it back if it cuts the controller off.

params:
  allow:
    type: list
    default: []
    description: The rules that open ports
    items:
      type: map
      keys:
        ports:
          type: list
          default: []
          items: {pattern: '[0-9]{1,5}(-[0-9]{1,5})?'}
          description: Ports, or ranges such as 31000-32000. Without any, every port, which needs `from`. Only tcp, udp and sctp have them
        protocol:
          default: tcp
          pattern: 'any|tcp|udp|sctp|icmp|icmpv6|igmp|ipip|gre|esp|ah|ospf|vrrp|[1-9]?[0-9]|1[0-9][0-9]|2[0-4][0-9]|25[0-5]'
          description: One of tcp, udp, sctp, icmp, icmpv6, igmp, ipip, gre, esp, ah, ospf and vrrp, an IP protocol's number, or any
        from: &sources
          type: hosts
          default: null
          pattern: '([0-9]{1,3}(\.[0-9]{1,3}){3}|[0-9a-fA-F]*:[0-9a-fA-F:]+)(/[0-9]{1,3})?'
          description: "Nodes, such as \"{{ groups.web }}\", addresses, or ranges such as 10.0.0.0/8. Without it, everyone"
  ssh_from: {<<: *sources, default: [0.0.0.0/0, "::/0"], description: "Who may reach SSH. To close it, give []"}
  ssh_port: {type: integer, default: 22, min: 1, max: 65535, description: SSH's port}
  ping: {type: boolean, default: true, description: Whether the node answers ping}

packages: [nftables]

files:
  /etc/stoker/firewall.nft: {template: firewall.nft.j2}
  /etc/systemd/system/stoker-firewall.service:
    # A restart would leave the node open for a moment.
    on_change: none
    content: |
      # Written by Stoker, which overwrites changes.
      [Unit]
      Description=Stoker's firewall
      DefaultDependencies=no
      Wants=network-pre.target
      Before=network-pre.target
      # That unit flushes every table when it starts.
      After=nftables.service local-fs.target

      [Service]
      Type=oneshot
      RemainAfterExit=yes
      ExecStart=/usr/sbin/nft --file /etc/stoker/firewall.nft
      ExecReload=/usr/sbin/nft --file /etc/stoker/firewall.nft
      ExecStop=-/usr/sbin/nft delete table inet stoker

      [Install]
      WantedBy=sysinit.target
  /etc/systemd/system/nftables.service.d/stoker-firewall.conf:
    content: |
      # Written by Stoker, which overwrites changes.
      # This unit flushes every table when it starts, reloads or stops. Stoker's table is loaded again at once.
      [Service]
      {%- for directive in ['ExecStartPost', 'ExecReload', 'ExecStopPost'] %}
      {{ directive }}=-/bin/sh -c '! systemctl is-active --quiet stoker-firewall.service || /usr/sbin/nft --file /etc/stoker/firewall.nft'
      {%- endfor %}
  /etc/stoker/firewall-guard.sh: {template: guard.sh}

services:
  # A reload swaps the rules in one transaction, so the node is never open in between.
  stoker-firewall: {on_change: reload}
  # It starts after the firewall and stops before it, so it never brings back a table that was removed on purpose.
  stoker-firewall-guard:
    exec: [/bin/sh, /etc/stoker/firewall-guard.sh]
    unit:
      Unit: {Requires: stoker-firewall.service, After: stoker-firewall.service}
      Install: {WantedBy: stoker-firewall.service}

check: {run: /usr/sbin/nft list chain inet stoker input | grep -q 'policy drop', timeout: 10s}
settle: 0s
confirm: 30s
