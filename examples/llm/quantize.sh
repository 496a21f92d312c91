#!/bin/sh
# Quantizes a Hugging Face model folder through quantd's routes, into a folder that transformers loads. It needs only
# curl and jq. If you have Python, prefer quantd-model (docs/models.md), which reads the model and checks the result.
#
#     Q=http://127.0.0.1:8080 examples/llm/quantize.sh MODEL_DIR OUT_DIR [SCHEME [ACTIVATIONS]]
#
# SCHEME is a query string, such as 'dtype=int4&block_size=64&method=mse'. ACTIVATIONS is float or dynamic.
# Set $TOKEN if the daemon wants one.
set -eu
usage="usage: $0 MODEL_DIR OUT_DIR [SCHEME [ACTIVATIONS]]"
model=${1:?$usage} out=${2:?$usage} scheme=${3:-dtype=int8} activations=${4:-float}
Q=${Q:-http://127.0.0.1:8080}

fail() {
    printf '%s\n' "$1" >&2
    exit 1
}

request() {
    curl --silent --show-error --globoff ${TOKEN:+-H "Authorization: Bearer $TOKEN"} "$@"
}

# Prints the reply. If the call is refused, shows why on standard error and fails.
call() {
    reply=$(request --fail-with-body "$@") || fail "$reply"
    printf '%s\n' "$reply"
}

upload() {
    printf '%s\n' "$shards" | while IFS= read -r shard; do
        call -T "$model/$shard" "$session/weights?$scheme"
    done
}

[ ! -e "$out" ] || fail "$out exists; name a new folder"
[ -f "$model/config.json" ] || fail "$model has no config.json; name a model's folder"

# These are the files that transformers reads. A folder may also hold the shards of an earlier save.
if [ -f "$model/model.safetensors" ]; then
    shards=model.safetensors
elif [ -f "$model/model.safetensors.index.json" ]; then
    shards=$(jq -r '[.weight_map[]] | unique[]' "$model/model.safetensors.index.json")
else
    fail "$model has neither model.safetensors nor an index of shards; quantd-model also reads pytorch_model.bin"
fi
printf '%s\n' "$shards" | while IFS= read -r shard; do
    [ -f "$model/$shard" ] || fail "$model lacks $shard, which its index names; download it again"
done

# The folder is made under a hidden name, and gets its own only when it is whole.
session=
scratch=$(mktemp -d "$(dirname "$out")/.quantize.XXXXXX")
trap 'rm -rf "$scratch"; [ -z "$session" ] || call -X DELETE "$session" >/dev/null' EXIT
trap 'exit 1' HUP INT TERM
staged=$scratch/model
mkdir "$staged"
made=$(call --data '{"ttl_seconds": 86400}' "$Q/sessions")
session=$Q/sessions/$(printf '%s' "$made" | jq -r .session)
export_url="$session/export?to=compressed-tensors&activations=$activations"

upload
if ! config=$(request --fail-with-body -T "$model/config.json" "$export_url&file=config" 2>/dev/null); then
    # A refusal may end with an exclude, a scale_dtype or both. They take the place of any that SCHEME has.
    detail=$(printf '%s' "$config" | jq -r .detail)
    advice=$(printf '%s' "$detail" | sed -n 's/.*; send the checkpoint again with //p' | sed 's/ and /\&/')
    if [ -n "$advice" ]; then
        printf 'Following this advice: %s\n' "$detail" >&2
        scheme=$(jq -rn --arg query "$scheme&$advice" '$query / "&" | INDEX(sub("=.*"; "")) | join("&")')
        upload
    fi
    config=$(request -T "$model/config.json" "$export_url&file=config")
    # Under nvfp4, layers that vLLM fuses share a global scale. Where they lie in several shards, the first shard learns
    # the range of the others only when it is sent again.
    case $config in *'different global scales'*) upload ;; esac
    config=$(call -T "$model/config.json" "$export_url&file=config")
fi
printf '%s\n' "$config" >"$staged/config.json"
request --fail -o "$staged/model.safetensors" "$export_url"

# All else comes along, such as the tokenizer and the model's own code, but for other copies of the float weights.
for file in "$model"/*; do
    case ${file##*/} in
    config.json | *.safetensors | *.index.json | pytorch_model*.bin | consolidated*.pth) ;;
    *.h5 | *.msgpack | *.ot | *.gguf | *.tflite | *.onnx | *.onnx_data | onnx | openvino | coreml | original) ;;
    *) cp -RL "$file" "$staged" ;;
    esac
done
mv "$staged" "$out"
