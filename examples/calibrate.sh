#!/usr/bin/env bash
# Calibrates on two batches, quantizes with the calibrated range and dequantizes, with curl and jq alone.
# The daemon is at $Q. Set $TOKEN if it wants one.
set -euo pipefail

Q=${Q:-http://127.0.0.1:8080}

# call PATH [CURL ARGUMENTS]: prints the reply, or the daemon's reason for refusing.
call() {
    local path=$1 reply
    shift
    if reply=$(curl -sS --fail-with-body ${TOKEN:+-H "Authorization: Bearer $TOKEN"} "$@" "$Q$path"); then
        printf '%s\n' "$reply"
    else
        printf '%s\n' "$reply" >&2
        return 1
    fi
}

# The first batch names no session, so the daemon makes one. The second joins it.
session=$(call /calibrate -d '{"input": [0.5, -1.25, 2.0, 0.125]}' | jq -r .session)
call "/calibrate?session=$session" -d '[-3.96875, 1.0, 0.25]' >/dev/null

echo "calibrated:"
call "/sessions/$session/calibrators/input" | jq -c '{batches, amax, scale}'

echo "quantized (5.0 is beyond the range, so it saturates):"
quantized=$(call "/quantize?session=$session" -d '[0.5, -1.26, 2.0, 5.0]')
jq -c '{values, scale, zero_point}' <<<"$quantized"

echo "dequantized:"
call /dequantize -d "$quantized" | jq -c .output

call "/sessions/$session" -X DELETE >/dev/null
