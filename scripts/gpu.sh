#!/usr/bin/env bash
# Tests and times the CUDA back end on a machine with a GPU, nvcc, CMake, Python and NumPy, and no network or Rust.
#
#   gpu.sh kit SOURCE VENV    on a machine with Rust: pack all else that the steps need into build/gpu-kit.tar.xz
#   gpu.sh [STEP...]          engine, stock, models, honest, cheating, bench; by default all, in that order
#
# With GPU=emulated the tests use no GPU, which tries these steps anywhere that has nvcc.
set -euo pipefail
cd "$(dirname "$0")/.."
archive=$PWD/build/gpu-kit.tar.xz
kit=$PWD/build/gpu-kit
work=${XDG_CACHE_HOME:-$HOME/.cache}/libcommitllm/gpu

program() {
    cargo test --release --locked --no-run --message-format=json-render-diagnostics "$@" |
        sed -n 's/.*"executable":"\([^"]*\/deps\/[^"]*\)".*/\1/p'
}

pack() {
    local source=$1 venv=$2
    rm -rf "$kit" && mkdir -p "$kit"/{stock,release,python/bin}
    tar -C "$source" --anchored --exclude=./{.git,media,docs,examples,tests,benches,models} -cf - . | tar -C "$kit/stock" -xf -
    tar -C "$source" -cf - models/templates models/ggml-vocab-llama-{bpe,spm}.gguf | tar -C "$kit/stock" -xf -
    cp -al "$kit/stock" "$kit/patched"
    GIT_CEILING_DIRECTORIES=$kit git -C "$kit/patched" apply "$PWD/engine-patches/llama.cpp/commitllm.patch"

    strip --strip-debug -o "$kit/release/libcommitllm.a" "${CARGO_TARGET_DIR:-target}/release/libcommitllm.a"
    strip -o "$kit/suite" "$(program --test suite)"
    strip -o "$kit/generation" "$(program --bench generation)"
    strip -o "$kit/audits" "$(program --bench audits)"

    # The Makefile takes this for its Python environment.
    cp -R "$venv"/lib/*/site-packages/{gguf,yaml,tqdm} "$venv/bin/ninja" "$kit/python"
    mv "$kit/python/ninja" "$kit/python/bin"
    printf '#!/bin/sh\nexec python3 "$@"\n' >"$kit/python/bin/python"
    chmod +x "$kit/python/bin/python"
    touch "$kit/python/ready"

    tar -C build --exclude=__pycache__ -cf - gpu-kit | xz -T0 -2 >"$archive"
    du -h "$archive"
}

suite() {
    # The tests use an emulated GPU unless GPU is set.
    if [[ ${GPU:-} == emulated ]]; then
        env -u GPU "$kit/suite" --nocapture --test-threads 1 "$@"
    else
        GPU=1 SOAK=build/gpu-figures.jsonl "$kit/suite" --nocapture --test-threads 1 "$@"
    fi
}

if [[ ${1:-} == kit ]]; then
    pack "$2" "$3"
    exit
fi
if [[ ! -e $archive ]]; then
    echo "$archive is missing: run \`make gpu-kit\` on a machine with Rust, and bring that file" >&2
    exit 2
fi
tar -C build -xf "$archive"
export PATH=$kit/python/bin:$PATH PYTHONPATH=$kit/python CARGO_TARGET_DIR=$kit CUDA=ON
cheats=(cuda::each_neighbouring cuda::faked_attention cuda::records_with)

[[ $# -gt 0 ]] || set -- engine stock models honest cheating bench
for step in "$@"; do
    echo "== $step"
    case $step in
    engine)
        LLAMA_CPP_DIR=$kit/patched scripts/engine.sh patched "$kit/patched" "$work/patched" build/bin llama-server llama-quantize
        scripts/engine.sh patched "$kit/patched" "$work/patched" build/test-bin cheating-server
        ln -sfn "$kit/stock" build/llama.cpp
        ;;
    stock) scripts/engine.sh stock "$kit/stock" "$work/stock" build/stock-bin llama-server ;;
    models) make --assume-old=engine VENV="$kit/python" LLAMA_CPP_DIR="$kit/stock" gpu-models ;;
    honest) suite cuda:: --skip cuda::trained "${cheats[@]/#/--skip=}" ;;
    cheating) suite "${cheats[@]}" ;;
    bench) nvidia-smi -L && GPU=1 "$kit/generation" 8B && GPU=1 "$kit/audits" 8B ;;
    *) echo "there is no step named $step" >&2 && exit 2 ;;
    esac
done
