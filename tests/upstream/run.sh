#!/usr/bin/env bash
# Runs llama.cpp's own server tests on the stock server, and those that pass on the patched one with --commitllm.
# They run in a network namespace that has only loopback.
set -euo pipefail
export COMMITLLM_BUILD=$PWD/build PYTHONPATH=$PWD/tests/upstream:. LLAMA_ARG_COMMITLLM_RING=16 LLAMA_ARG_THREADS=1
work=$PWD/build/upstream

# passes SERVER TEST...: the tests that pass, a line each.
passes() (
    rm -rf "$work/tools" && mkdir -p "$work/tools/server" && cp -R build/llama.cpp/tools/server/tests "$work/tools/server"
    cd "$work/tools/server/tests" && mkdir -p tmp state
    export LLAMA_SERVER_BIN_PATH=$COMMITLLM_BUILD/$1/llama-server LLAMA_CACHE=$PWD/tmp COMMITLLM_STATE=$PWD/state
    unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' - \
        pytest -p overlay -m 'not slow and not heavy' --timeout 60 -v --tb=short "${@:2}" >"$work/$1.log" 2>&1 || true
    sed -n 's/^\(unit\/.*\) PASSED .*/\1/p' "$work/$1.log" | sort
    rm -rf state
)

mkdir -p "$work" && ln -sfn ../llama.cpp/models "$work/models"
passes stock-bin unit >"$work/stock"
passes bin "@$work/stock" >"$work/patched"
echo "stock: $(tail -n 1 "$work/stock-bin.log" | tr -d =)"
echo "$(wc -l <"$work/patched") of the $(wc -l <"$work/stock") that pass there pass with --commitllm"
[[ -s $work/stock ]] && diff "$work/stock" "$work/patched"
