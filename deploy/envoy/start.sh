#!/bin/sh
# Runs Envoy with ext-proc.yaml. Arguments go to Envoy, and these variables are optional:
#
#   LISTEN, GUARD, ENGINE   HOST:PORT of each, in place of the file's loopback addresses
#   GUARD_HAS_KEYS          1 if the guard runs with --keys
#   TLS                     a folder with tls.crt and tls.key, for clients, and maybe ca.crt, for the guard
#   ENGINE_CA               the CAs of engines that have HTTPS, in place of the system's
#   RECORD                  a file that gets each request that has a body, for `admission check`
set -eu
# A record holds prompts.
umask 077
export LC_ALL=C
: "${LISTEN:=127.0.0.1:8080}" "${GUARD:=127.0.0.1:50051}" "${ENGINE:=127.0.0.1:8000}"
work=$(mktemp -d)

fail() { echo "Error: $1" >&2; exit 2; }
edit() { printf '%s\n' "$@" >> "$work/edits"; }
switch_on() { edit "s/^#$1/$(echo "#$1" | sed 's/./ /g')/"; }
fill() { edit "s|\"<$1>|\"$(printf %s "$2" | sed 's/[\\"]/\\&/g; s/[\\&|]/\\&/g')|"; }

# The name of a variable, its value, and the port that marks its place in the file.
address() {
    printf %s "$2" | grep -Eqx '[]A-Za-z0-9._:[-]+:[0-9]+' || fail "$1 must be HOST:PORT, not $2."
    host=$(printf %s "${2%:*}" | tr -d '[]')
    edit "s/address: 127.0.0.1, port_value: $3}/address: \"$host\", port_value: ${2##*:}}/"
}

# The name of a secret that ext-proc.yaml asks for, and its content.
secret() {
    kind=type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret
    echo "resources: [{\"@type\": $kind, name: $1, $2}]" > "$work/$1.yaml"
}

address LISTEN "$LISTEN" 8080
address GUARD "$GUARD" 50051
address ENGINE "$ENGINE" 8000

# Whoever sets this expects a locked door, and must not get an open one.
[ -z "${API_KEYS:-}" ] || fail "Envoy no longer checks API_KEYS. Run \`admission keys import $API_KEYS \
--keys keys.yaml\`, give the guard --keys keys.yaml, and set GUARD_HAS_KEYS=1 in place of API_KEYS."

if [ "${GUARD_HAS_KEYS:-0}" != 0 ]; then
    edit '/- remove: x-tenant$/d' '/- remove: x-user$/d' 's/- key: judged$/- key: authenticated/'
    edit 's/%REQ(x-tenant)%/%RESP(x-admission-tenant)%/'
fi

if [ -n "${TLS:-}" ]; then
    secret identity "tls_certificate:
      {certificate_chain: {filename: '$TLS/tls.crt'}, private_key: {filename: '$TLS/tls.key'}}"
    if [ -e "$TLS/ca.crt" ]; then
        secret authority "validation_context: {trusted_ca: {filename: '$TLS/ca.crt'}}"
        switch_on mtls
    fi
    switch_on tls
    fill SECRETS "$work"
    edit "s/{exact: 127.0.0.1}/{exact: \"$(printf %s "${GUARD%:*}" | tr -d '[]')\"}/"
    printf %s "$GUARD" | grep -Eq '^(\[|[0-9.]+:)' || edit 's/san_type: IP_ADDRESS/san_type: DNS/'
fi

# Envoy takes one file, and OpenSSL keeps the system's CAs in a file, in folders, or in both.
system_cas() (
    IFS=:
    set -- "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}"
    for folder in ${SSL_CERT_DIR:-/etc/ssl/certs}; do set -- "$@" "$folder"/????????.[0-9]; done
    sed -n '/BEGIN CERTIFICATE/,/END CERTIFICATE/p' "$@" || true
)
[ -n "${ENGINE_CA:-}" ] || system_cas > "$work/system.pem" 2> /dev/null
if [ -n "${ENGINE_CA:-}" ] || [ -s "${ENGINE_CA:=$work/system.pem}" ]; then
    edit 's/verify_certificate_hash: .*/trusted_ca: {filename: "<ENGINE_CA>"}/'
    fill ENGINE_CA "$ENGINE_CA"
fi

if [ -n "${RECORD:-}" ]; then
    switch_on record
    fill RECORD "$RECORD"
fi

sed -f "$work/edits" "$(dirname "$0")/ext-proc.yaml" > "$work/envoy.yaml"
exec envoy --config-path "$work/envoy.yaml" --disable-hot-restart \
    --service-cluster admission-gateway --service-node "$(uname -n)" "$@"
