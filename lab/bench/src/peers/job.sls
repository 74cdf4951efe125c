params:
  file.managed: [{name: /etc/job/params}, {source: salt://params}]
configure:
  cmd.script: [{source: salt://configure}, {creates: /etc/job/servers}]
proxy:
  file.managed: [{name: /etc/job/proxy}, {source: salt://proxy}]
unit:
  file.managed: [{name: /etc/systemd/system/job.service}, {source: salt://job.service}]
job:
  service.running: [{enable: true}]
