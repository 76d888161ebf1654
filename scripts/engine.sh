#!/usr/bin/env bash
# Builds llama.cpp in the cache and copies the named programs into the checkout.
#
#   engine.sh patched|stock SOURCE WORK DESTINATION TARGET...
#
# SOURCE is only read. Files reach WORK only when their content changed, so a
# second run, or a run from another checkout, compiles nothing.
# CUDA=ON builds that back end too. A TARGET that is an object file is only compiled.
set -euo pipefail

flavour=$1 source=$2 work=$3 destination=$4
shift 4
root=$(cd "$(dirname "$0")/.." && pwd)
patch=$root/engine-patches/llama.cpp/commitllm.patch
options=(
    -G Ninja -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=OFF -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
    -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
    -DGGML_METAL=OFF -DGGML_BLAS=OFF "-DGGML_CUDA=${CUDA:-OFF}"
)
mkdir -p "$work" "$destination"

# A user's own checkout can change at any time; the pinned source cannot.
if [[ -n ${LLAMA_CPP_DIR:-} ]] || ! cmp -s "$patch" "$work/applied.patch"; then
    staging=$(mktemp -d "$work/staging.XXXXXX")
    trap 'rm -rf "$staging"' EXIT
    tar -C "$source" --anchored --exclude=./.git --exclude=./build --exclude='./build-*/*' --exclude='./models/*.gguf' -cf - . |
        tar -C "$staging" -xf -
    if [[ $flavour == patched && ! -e $staging/src/llama-commitllm.cpp ]]; then
        GIT_CEILING_DIRECTORIES=$work git -C "$staging" apply "$patch"
    fi
    cmake -E copy_directory_if_different "$staging" "$work/source"
    cp "$patch" "$work/applied.patch"
fi

if [[ $flavour == patched ]]; then
    mkdir -p "$work/prefix/lib"
    cmake -E copy_directory_if_different "$root/include" "$work/prefix/include"
    cmake -E copy_if_different "${CARGO_TARGET_DIR:-$root/target}/release/libcommitllm.a" "$work/prefix/lib"
    cmake -E copy_directory_if_different "$root/tests/engine" "$work/tests"
    options+=(-DLLAMA_COMMITLLM=ON "-DCMAKE_PREFIX_PATH=$work/prefix" "-DCMAKE_PROJECT_llama.cpp_INCLUDE=$work/tests/targets.cmake")
fi

if [[ ! -e $work/build/build.ninja || $(cat "$work/options" 2>/dev/null) != "${options[*]}" ]]; then
    cmake -S "$work/source" -B "$work/build" --log-level=WARNING "${options[@]}"
    echo "${options[*]}" >"$work/options"
fi
# Every run of ninja warns that there is no web UI to embed.
ninja -C "$work/build" -j "${JOBS:-$(nproc)}" "$@" |
    sed -u '/Entering directory/d; /Provisioning UI assets/d; /^CMake Warning at .*ui-assets/,/^-- /d'
for target in "$@"; do
    [[ $target == *.o ]] || cmake -E copy_if_different "$work/build/bin/$target" "$destination"
done
