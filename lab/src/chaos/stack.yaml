name: chaos
params:
  version: {}
  status: {default: "0", description: What the second script exits with}
  reboot: {type: boolean, default: false}
groups:
  all: {select: {}}
steps:
  prepare:
    nodes: all
    retries: 1
    env: {VERSION: "{{ params.version }}", STATUS: "0"}
    # It notes on the node when it begins and ends, under the name of its attempt.
    run: &script |
      attempt=${STOKER_OUTPUTS#/run/stoker-step-}
      attempt=${attempt%/*}
      echo "begin $attempt" >>/var/lib/chaos
      seq 1 2000
      sleep 0.5
      seq 2001 4000
      echo "end $attempt $STATUS" >>/var/lib/chaos
      exit "$STATUS"
  serve:
    nodes: all
    env: {STATUS: "{{ params.status }}"}
    files:
      /srv/chaos/index.html: {content: "{{ params.version }}"}
    run: *script
    reboot: "{{ params.reboot }}"
    services:
      web: {exec: [busybox, httpd, -f, -p, "8080", -h, /srv/chaos]}
    check: {http: "http://127.0.0.1:8080/"}
    settle: 300ms
