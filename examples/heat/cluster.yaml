# controller deploy examples/heat/cluster.yaml -e examples/heat/env.yaml --all
heat_template_version: wallaby
description: Masters that publish the cluster's settings, and racks of workers that fetch them

parameters:
  masters: {type: number, default: 2, constraints: [{range: {min: 1}}]}
  racks: {type: number, default: 2}
  racks_to_remove: {type: comma_delimited_list, default: []}
  cluster_name: {type: string, default: example}

resources:
  network:
    type: OS::Neutron::Net

  secret_path:
    type: OS::Heat::RandomString

  master_group:
    type: OS::Heat::ResourceGroup
    properties:
      count: {get_param: masters}
      resource_def:
        type: Example::Master
        properties: {network: {get_resource: network}}

  identify:
    type: OS::Heat::SoftwareConfig
    properties:
      group: script
      outputs: [{name: host}]
      config: |
        #!/bin/sh
        printf %s "$(hostname)" >"$heat_outputs_path.host"

  identities:
    type: OS::Heat::SoftwareDeploymentGroup
    properties:
      config: {get_resource: identify}
      servers: {get_attr: [master_group, attributes, server]}

  publish:
    type: OS::Heat::SoftwareConfig
    properties:
      group: script
      inputs: [{name: settings, type: Json}, {name: path}]
      config: {get_file: scripts/publish.sh}

  settings:
    type: OS::Heat::SoftwareDeploymentGroup
    update_policy:
      rolling_update: {max_batch_size: 1}
    properties:
      config: {get_resource: publish}
      servers: {get_attr: [master_group, attributes, server]}
      actions: [CREATE, UPDATE, DELETE]
      input_values:
        path: {get_attr: [secret_path, value]}
        settings:
          name: {get_param: cluster_name}
          masters: {get_attr: [identities, host]}

  serve:
    type: OS::Heat::SoftwareConfig
    properties:
      group: script
      config: {get_file: scripts/serve.sh}

  serving:
    type: OS::Heat::SoftwareDeploymentGroup
    depends_on: settings
    properties:
      config: {get_resource: serve}
      servers: {get_attr: [master_group, attributes, server]}
      actions: [CREATE, DELETE]

  rack_group:
    type: OS::Heat::ResourceGroup
    depends_on: serving
    properties:
      count: {get_param: racks}
      removal_policies: [{resource_list: {get_param: racks_to_remove}}]
      resource_def:
        type: rack.yaml
        properties:
          rack: rack-%index%
          url:
            make_url:
              scheme: http
              host: {get_attr: [master_group, resource.0.address]}
              path: {get_attr: [secret_path, value]}

outputs:
  masters:
    value: {get_attr: [master_group, address]}
  workers:
    description: By rack, what each worker has signalled
    value: {get_attr: [rack_group, attributes, signals]}
