heat_template_version: wallaby

parameters:
  network: {type: string}
  flavor: {type: string}

resources:
  port:
    type: OS::Neutron::Port
    properties: {network: {get_param: network}}

  server:
    type: OS::Nova::Server
    properties:
      flavor: {get_param: flavor}
      user_data_format: SOFTWARE_CONFIG
      networks: [{port: {get_resource: port}}]

outputs:
  server: {value: {get_resource: server}}
  address: {value: {get_attr: [port, fixed_ips, 0, ip_address]}}
