#!/bin/sh
# Notes on the node when it begins and ends, under the name of its attempt.
attempt=${STOKER_OUTPUTS#/run/stoker-step-}
attempt=${attempt%/*}
echo "begin $attempt $VALUE" >>/var/lib/chaos
seq 1 2000
sleep 0.5
seq 2001 4000
echo "end $attempt $STATUS" >>/var/lib/chaos
exit "$STATUS"
