name: base
params:
  version: {}
  status: {default: "0", description: What the script exits with}
  reboot: {type: boolean, default: false}
groups:
  web: {select: {role: web}}
steps:
  serve:
    nodes: web
    env: {VALUE: "{{ params.version }}", STATUS: "{{ params.status }}"}
    files:
      /srv/base/index.html: {content: "{{ params.version }}"}
    script: note.sh
    reboot: "{{ params.reboot }}"
    services:
      base: {exec: [busybox, httpd, -f, -p, "8081", -h, /srv/base]}
    check: {http: "http://127.0.0.1:8081/"}
    settle: 300ms
