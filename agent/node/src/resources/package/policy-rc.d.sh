#!/bin/sh
# Stoker puts this here while it installs packages, so that they start no service which a step declares.
# For any other service or caller, the answer is what it would be without Stoker.

earlier=/usr/sbin/policy-rc.d.before-stoker
allow=104
deny=101

if [ "$1" = --quiet ]; then
  name=$2 action=$3
else
  name=$1 action=$2
fi

# systemd gives no answer while it executes itself anew, as after its own upgrade.
property() {
  until systemctl show --property="$1" --value -- "$name" 2>/dev/null; do sleep 0.1; done
}

case " ${STOKER_HELD_DOWN:-} " in *" $name "*)
  case $action in start | restart | force-reload) exit $deny ;; esac
esac

case " ${STOKER_HELD_RUNNING:-} " in *" $name "*)
  case $action in restart | try-restart | force-reload)
    case $(property ActiveState) in active | reloading | refreshing)
      property Id >>"${STOKER_DENIED_RESTARTS:?}"
      exit $deny
    esac
  esac
esac

if [ -x $earlier ]; then
  exec $earlier "$@"
fi
# invoke-rc.d puts an action in parentheses if the service is disabled.
case $action in
  "("*) exit $deny ;;
  *) exit $allow ;;
esac
