#!/bin/sh
# Returns once no client is connected to LISTEN. Envoy stops at once on SIGTERM, so run this first.
# Envoy closes a connection with its first reply after 20 seconds, or once it has idled for 120.
set -u
: "${LISTEN:=127.0.0.1:8080}" "${SETTLE_SECONDS:=5}"
established=$(printf '^ *[0-9]+: [0-9A-F]+:%04X [0-9A-F:]+ 01 ' "${LISTEN##*:}")

# New clients come until the load balancer has dropped this Envoy, and the last reply's usage has
# yet to be reported. So it must stay without clients for a while.
quiet=0
while [ "$quiet" -lt "$SETTLE_SECONDS" ]; do
    sleep 1
    if grep -Eqs "$established" /proc/net/tcp /proc/net/tcp6; then quiet=0; else quiet=$((quiet + 1)); fi
done
