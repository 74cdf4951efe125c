heat_template_version: wallaby

parameters:
  rack: {type: string}
  url: {type: string}
  workers_per_rack: {type: number}

resources:
  workers:
    type: OS::Heat::ResourceGroup
    properties:
      count: {get_param: workers_per_rack}
      resource_def:
        type: worker.yaml
        properties: {rack: {get_param: rack}, url: {get_param: url}}

outputs:
  signals: {value: {get_attr: [workers, signal]}}
