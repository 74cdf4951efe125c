heat_template_version: wallaby
description: A member of a pool, which is replaced when it stops

parameters:
  pool: {type: string}
  security_group: {type: string}
  version: {type: string}
  root_stack: {type: string}

resources:
  server:
    type: OS::Nova::Server
    properties:
      security_groups: [{get_param: security_group}]
      user_data_format: SOFTWARE_CONFIG

  config:
    type: OS::Heat::SoftwareConfig
    properties:
      group: script
      inputs: [{name: version}]
      config: {get_file: scripts/website.sh}

  website:
    type: OS::Heat::SoftwareDeployment
    properties:
      config: {get_resource: config}
      server: {get_resource: server}
      input_values: {version: {get_param: version}}

  member:
    type: OS::Octavia::PoolMember
    properties: {pool: {get_param: pool}, address: {get_attr: [server, first_address]}, protocol_port: 80}

  alarm_queue:
    type: OS::Zaqar::Queue

  stopped:
    type: OS::Aodh::EventAlarm
    properties:
      event_type: compute.instance.update
      query:
        - {field: traits.instance_id, op: eq, value: {get_resource: server}}
        - {field: traits.state, op: eq, value: stopped}
      alarm_queues: [{get_resource: alarm_queue}]

  trigger:
    type: OS::Zaqar::MistralTrigger
    properties: {queue_name: {get_resource: alarm_queue}, workflow_id: {get_resource: heal}}

  heal:
    type: OS::Mistral::Workflow
    properties:
      type: direct
      tasks:
        - name: mark
          action:
            str_replace:
              template: heat.resources_mark_unhealthy stack_id=STACK resource_name=server mark_unhealthy=true
              params: {STACK: {get_param: "OS::stack_id"}}
          on_success: [update]
        - name: update
          action:
            str_replace:
              template: heat.stacks_update stack_id=STACK existing=true
              params: {STACK: {get_param: root_stack}}

outputs:
  address: {value: {get_attr: [server, first_address]}}
