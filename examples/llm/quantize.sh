#!/bin/sh
# Quantizes a Hugging Face model folder through quantd, into a folder that transformers loads.
#
#     Q=http://127.0.0.1:8080 examples/llm/quantize.sh MODEL_DIR OUT_DIR [SCHEME [ACTIVATIONS]]
#
# SCHEME is a query string, such as 'dtype=int4&block_size=64&method=mse'. ACTIVATIONS is float or per_token.
# Set $TOKEN if the daemon wants one.
set -eu
usage="usage: $0 MODEL_DIR OUT_DIR [SCHEME [ACTIVATIONS]]"
model=${1:?$usage} out=${2:?$usage} scheme=${3:-dtype=int8} activations=${4:-float}
Q=${Q:-http://127.0.0.1:8080}

# Prints the reply. If the call is refused, shows why on standard error and fails.
call() {
    reply=$(curl --silent --show-error --globoff --fail-with-body ${TOKEN:+-H "Authorization: Bearer $TOKEN"} "$@") || {
        printf '%s\n' "$reply" >&2
        return 1
    }
    printf '%s\n' "$reply"
}

if [ -e "$out" ]; then
    echo "$out exists; name a new folder" >&2
    exit 1
fi
made=$(call --data '{"ttl_seconds": 86400}' "$Q/sessions")
session=$Q/sessions/$(printf '%s' "$made" | jq -r .session)
trap 'call -X DELETE "$session" >/dev/null' EXIT

# Only these are what transformers reads: some folders hold the weights again, as consolidated.safetensors.
for shard in "$model"/model*.safetensors; do
    call -T "$shard" "$session/weights?$scheme"
done
export_url="$session/export?to=compressed-tensors&activations=$activations"
config=$(call "$export_url&file=config")

mkdir "$out" # Only now, so that a refusal leaves nothing in the way of another try.
for file in "$model"/*; do
    case $file in
    */config.json | *.index.json) ;;
    *.json | *.txt | *.model | *.jinja) cp "$file" "$out" ;; # The tokenizer.
    esac
done
printf '%s' "$config" | jq -s add "$model/config.json" - >"$out/config.json"
curl --silent --show-error --fail ${TOKEN:+-H "Authorization: Bearer $TOKEN"} -o "$out/model.safetensors" "$export_url"
