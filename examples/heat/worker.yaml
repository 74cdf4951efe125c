heat_template_version: wallaby

parameters:
  rack: {type: string}
  url: {type: string}
  flavor: {type: string}

resources:
  handle:
    type: OS::Heat::WaitConditionHandle

  files:
    type: OS::Heat::CloudConfig
    properties:
      cloud_config:
        write_files:
          - {path: /etc/example/rack, content: {get_param: rack}}
          - {path: /etc/example/url, content: {get_param: url}, permissions: "0600"}

  user_data:
    type: OS::Heat::MultipartMime
    properties:
      parts:
        - config: {get_resource: files}
        - config:
            str_replace:
              params: {wc_notify: {get_attr: [handle, curl_cli]}}
              template: |
                #!/bin/sh -e
                curl -fsS "$(cat /etc/example/url)" -o /etc/example/settings.json
                wc_notify --data-binary "{\"data\": \"$(hostname) is in $(cat /etc/example/rack)\"}"

  server:
    type: OS::Nova::Server
    properties:
      flavor: {get_param: flavor}
      user_data_format: RAW
      user_data: {get_resource: user_data}

  ready:
    type: OS::Heat::WaitCondition
    depends_on: server
    properties: {handle: {get_resource: handle}, timeout: 120}

outputs:
  signal: {value: {get_attr: [ready, data]}}
