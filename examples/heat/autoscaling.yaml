# controller deploy examples/heat/autoscaling.yaml --all
# controller scale autoscaling scale_up
heat_template_version: wallaby
description: Web servers behind a firewall and a load balancer, which scale and heal

parameters:
  version: {type: string, default: v1}

resources:
  web_access:
    type: OS::Neutron::SecurityGroup
    properties:
      rules:
        - {protocol: icmp}
        - {protocol: tcp, port_range_min: 22, port_range_max: 22}
        # The servers may reach each other on any port.
        - {protocol: tcp, remote_mode: remote_group_id}

  balancer:
    type: OS::Octavia::LoadBalancer
    properties: {vip_subnet: private}

  listener:
    type: OS::Octavia::Listener
    properties: {loadbalancer: {get_resource: balancer}, protocol: HTTP, protocol_port: 80}

  pool:
    type: OS::Octavia::Pool
    properties: {listener: {get_resource: listener}, protocol: HTTP, lb_algorithm: ROUND_ROBIN}

  monitor:
    type: OS::Octavia::HealthMonitor
    properties: {pool: {get_resource: pool}, type: HTTP, delay: 1, timeout: 2, max_retries: 2}

  public_address:
    type: OS::Neutron::FloatingIP
    properties: {floating_network: public, port_id: {get_attr: [balancer, vip_port_id]}}

  servers:
    type: OS::Heat::AutoScalingGroup
    properties:
      min_size: 2
      max_size: 4
      rolling_updates: {min_in_service: 1, max_batch_size: 1}
      resource:
        type: web_server.yaml
        properties:
          pool: {get_resource: pool}
          security_group: {get_resource: web_access}
          version: {get_param: version}
          root_stack: {get_param: "OS::stack_id"}

  scale_up:
    type: OS::Heat::ScalingPolicy
    properties: {auto_scaling_group_id: {get_resource: servers}, adjustment_type: change_in_capacity, scaling_adjustment: 1}

  scale_down:
    type: OS::Heat::ScalingPolicy
    properties:
      auto_scaling_group_id: {get_resource: servers}
      adjustment_type: change_in_capacity
      scaling_adjustment: -1
      cooldown: 300

outputs:
  website_url:
    value: {make_url: {scheme: http, host: {get_attr: [public_address, floating_ip_address]}, path: /}}
  servers:
    value: {get_attr: [servers, outputs_list, address]}
