#!/usr/bin/env bash
# What `make demo` runs: an honest server verifies, and one that runs Q4_K_M while claiming Q8_0 is caught.
set -euo pipefail
cd "$(dirname "$0")/.."

claimed=build/models/smollm2-135m-q8_0.gguf
work=$(mktemp -d build/demo.XXXXXX)
server=
stop() {
    [[ -z $server ]] || { kill "$server" 2>/dev/null && wait "$server"; } || true
    server=
}
trap 'stop; rm -rf "$work"' EXIT

# ask SERVER STATUS [OPTION]: starts the server, chats with it, and expects that exit status.
ask() {
    "$1" -m "$claimed" --commitllm "$work/state" --commitllm-ring 256 --host 127.0.0.1 --port 0 "${@:3}" >"$work/log" 2>&1 &
    server=$!
    local url status=0
    until url=$(grep -o -m1 'listening on http://[0-9.:]*' "$work/log"); do
        kill -0 "$server" 2>/dev/null || { cat "$work/log"; exit 1; }
        sleep 0.1
    done
    build/bin/commitllm chat --url "${url##* }" --key "$work/key" --temperature 0 --max-tokens 60 \
        'Why is the sky blue? Answer in one sentence.' || status=$?
    stop
    [[ $status == "$2" ]] || { echo "The demo expected exit status $2, and got $status." >&2; exit 1; }
}

printf '\n== The client makes a key from the Q8_0 weights, and needs them no more ==\n\n'
build/bin/commitllm keygen "$claimed" -o "$work/key"

printf '\n== An honest server ==\n\n'
ask build/bin/llama-server 0

printf '\n== A server that runs Q4_K_M while claiming Q8_0 ==\n\n'
echo '[{"weights": "build/models/smollm2-135m-q4_k_m.gguf"}]' >"$work/cheats"
CHEATS=$work/cheats ask build/test-bin/cheating-server 1 --commitllm-whole
