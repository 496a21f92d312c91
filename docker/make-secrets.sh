#!/usr/bin/env bash
# Makes the secrets of compose.yaml that are missing: the database's password, and one token for clients.
set -euo pipefail
folder=$(dirname "$0")/secrets

# The containers' users must be able to read the files, so it is the folder that keeps others out.
install -d -m 700 "$folder"
for name in database_password tokens; do
    if [[ ! -s $folder/$name ]]; then
        openssl rand -hex 32 >"$folder/$name"
        chmod 644 "$folder/$name"
        echo "Made $folder/$name"
    fi
done
