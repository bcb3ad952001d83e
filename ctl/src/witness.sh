#!/bin/sh
# Run this as root on the quorum device's host. It starts a witness there, now and at each boot.
# It holds the cluster's key, so keep no copy of it.
set -eu
# SETTINGS
folder=/etc/quorumd/$name
unit=quorumd@$name.service

if ! systemctl cat quorumd@.service >/dev/null 2>&1; then
    echo "error: install the package quorumd on this host first" >&2
    exit 1
fi

install -d -m 755 "$folder"
printf %s "$conf" | install -m 644 /dev/stdin "$folder/corosync.conf"
printf "$key" | install -m 400 -o quorumd /dev/stdin "$folder/authkey"
echo "QUORUMD_OPTIONS=--config $folder/corosync.conf --node $id" >"$folder/environment"

if ! systemctl restart "$unit"; then
    systemctl stop "$unit"
    journalctl -q -n 10 -o cat -u "$unit" >&2
    echo "help: if UDP port $port is taken, set 'witness_port' beside 'host' in each node's corosync.conf, and repeat this" >&2
    exit 1
fi
systemctl --quiet enable "$unit"
echo "$unit runs, on UDP port $port."
