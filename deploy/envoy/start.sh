#!/bin/sh
# Runs Envoy with ext-proc.yaml. Arguments go to Envoy, and these variables are optional:
#
#   LISTEN, GUARD, ENGINE   HOST:PORT of each, in place of the file's loopback addresses
#   API_KEYS                a folder with a file for each tenant, with one key on each line; # is a comment
#   GUARD_HAS_KEYS          1 if the guard runs with --keys. Use it in place of API_KEYS
#   TLS                     a folder with tls.crt, tls.key and ca.crt, for clients and the guard
#   RECORD                  a file that gets each request that has a body, for `admission check`
set -eu
# What it writes holds keys, and a record holds prompts.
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

if [ -n "${API_KEYS:-}" ]; then
    for file in "$API_KEYS"/*; do
        [ -f "$file" ] || fail "API_KEYS must be a folder with a file for each tenant: $file"
        ! grep -q '^keys:' "$file" || fail "$file is for the guard's --keys, and not for API_KEYS."
        tenant=$(basename "$file" | sed "s/'/''/g")
        # A byte order mark, comments, blank lines and the space around a key are no part of it.
        sed -E "1s/^\xef\xbb\xbf//; s/(^|\s)#.*//; s/^\s*//; s/\s*$//; /^$/d; s/'/''/g" "$file" |
            sort -u > "$work/keys"
        grep -q . "$work/keys" || echo "Warning: $file has no key, so its tenant is locked out." >&2
        while read -r key || [ -n "$key" ]; do
            printf "%24s- {client: '%s', key: '%s'}\n" "" "$tenant" "$key"
        done < "$work/keys"
    done > "$work/credentials"
    switch_on keys
    if [ -s "$work/credentials" ]; then
        edit "/ credentials: \[]$/r $work/credentials" 's/ credentials: \[]$/ credentials:/'
    fi
elif [ "${GUARD_HAS_KEYS:-0}" != 0 ]; then
    edit '/- remove: x-tenant$/d' '/- remove: x-user$/d' 's/- key: judged$/- key: authenticated/'
    edit 's/%REQ(x-tenant)%/%RESP(x-admission-tenant)%/'
fi

if [ -n "${TLS:-}" ]; then
    secret identity "tls_certificate:
      {certificate_chain: {filename: '$TLS/tls.crt'}, private_key: {filename: '$TLS/tls.key'}}"
    secret authority "validation_context: {trusted_ca: {filename: '$TLS/ca.crt'}}"
    switch_on tls
    fill SECRETS "$work"
    edit "s/{exact: 127.0.0.1}/{exact: \"$(printf %s "${GUARD%:*}" | tr -d '[]')\"}/"
    printf %s "$GUARD" | grep -Eq '^(\[|[0-9.]+:)' || edit 's/san_type: IP_ADDRESS/san_type: DNS/'
fi

if [ -n "${RECORD:-}" ]; then
    switch_on record
    fill RECORD "$RECORD"
fi

sed -f "$work/edits" "$(dirname "$0")/ext-proc.yaml" > "$work/envoy.yaml"
exec envoy --config-path "$work/envoy.yaml" --disable-hot-restart \
    --service-cluster admission-gateway --service-node "$(uname -n)" "$@"
