#!/usr/bin/env bash
# Tries each way to get libcommitllm outside the checkout, on what is committed, and audits a real server with it.
#
#   run.sh CACHE [git] [crate] [verify-only] [arm] [python]
set -euo pipefail
cache=$1 root=$PWD work=$(mktemp -d) servers=()
shift
trap 'kill "${servers[@]}"; rm -rf "$work"' EXIT
model=$root/build/models/smollm2-135m-q8_0.gguf
export CARGO_TARGET_DIR=$cache/packages
cd "$work"

free_port() { python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'; }

# serve COMMAND...: starts a server, and sets `url`.
serve() {
    port=$(free_port) && url=http://127.0.0.1:$port
    "$@" --host 127.0.0.1 --port "$port" >"server-$port.log" 2>&1 &
    servers+=($!)
    curl -sf --retry 120 --retry-all-errors --retry-delay 1 -o /dev/null "$url/v1/commitllm/info" || { cat "server-$port.log"; exit 1; }
}

example() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{/^\`\`\`/!p}" "$root/docs/c-api.md"; }

# vectors PREFIX RUNNER...: the frozen vectors, as the test of C leaves them, give the verdicts of this machine's Rust, byte for byte.
vectors() {
    "${CC:-cc}" -static -I "$1/include" "$root/tests/packages/vectors.c" "$1/lib/libcommitllm.a" -lm -o vectors 2>link.log || cat link.log
    "${@:2}" ./vectors "$root"/build/vectors/* | grep -c verified
}

try_git() {
    cargo install -q --locked --git "file://$root" --root installed commitllm-cli
    installed/bin/commitllm chat --url "$url" --key key --max-tokens 9 Hi | grep ^VERIFIED
}

try_crate() {
    cargo package -q --locked --no-verify --allow-dirty --manifest-path "$root/Cargo.toml" -p commitllm
    mkdir crate && tar -xf "$CARGO_TARGET_DIR"/package/commitllm-[0-9]*.crate -C crate --strip-components 1
    cargo new -q app && example rust >app/src/main.rs && cp crate/Cargo.lock app
    printf 'commitllm = { path = "../crate" }\nureq = { version = "3", default-features = false }\n' >>app/Cargo.toml
    cargo run -q --release --manifest-path app/Cargo.toml key "$url" | grep -x Verified
}

try_verify-only() {
    CARGO_TERM_QUIET=true make -s -C "$root" install-verify-only PREFIX="$work/small"
    [[ $(nm -D small/lib/libcommitllm.so | grep -c cl_provider) == 0 ]]
    vectors small
    example c >audit.c && read -ra flags < <(PKG_CONFIG_PATH=small/lib/pkgconfig pkg-config --cflags --libs commitllm)
    cc audit.c "${flags[@]}" -o audit && ./audit key "$url" | grep -o '"verdict":"verified"'
    wc -c small/lib/libcommitllm.so "$root/build/prefix/lib/libcommitllm.so"
}

# It needs Debian's qemu-user and gcc-aarch64-linux-gnu.
try_arm() {
    local rust=$cache/rust-aarch64 target=aarch64-unknown-linux-gnu tools=aarch64-linux-gnu
    [[ -x $rust/bin/cargo ]] || micromamba create -y -q -p "$rust" -c conda-forge --no-deps rust=1.94 rust-std-{x86_64,aarch64}-unknown-linux-gnu=1.94
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=$tools-gcc PATH=$rust/bin:$PATH \
        cargo build -q --release --locked --manifest-path "$root/Cargo.toml" -p commitllm-capi --target $target
    CC=$tools-gcc AR=$tools-ar OBJCOPY=$tools-objcopy "$root/packaging/install.sh" "$CARGO_TARGET_DIR/$target/release/libcommitllm.a" arm
    CC=$tools-gcc vectors arm qemu-aarch64
    example c >audit.c && $tools-gcc -static -I arm/include audit.c arm/lib/libcommitllm.a -lm -o audit 2>link.log
    qemu-aarch64 ./audit key "$url" | grep -o '"verdict":"verified"'
}

try_python() {
    local source=$cache/llama-cpp-python patches=$root/engine-patches
    python3 -m venv "$source-venv"
    rm -rf "$source" && mkdir "$source"
    "$root/build/venv/bin/pip" download -q --no-deps --no-binary :all: --no-build-isolation llama-cpp-python==0.3.38
    tar -xf llama_cpp_python-*.tar.gz -C "$source" --strip-components 1 --exclude=.git
    GIT_CEILING_DIRECTORIES=$cache git -C "$source" apply "$patches/llama-cpp-python/commitllm.patch"
    GIT_CEILING_DIRECTORIES=$source/vendor git -C "$source/vendor/llama.cpp" apply "$patches/llama.cpp/commitllm.patch"
    # The server needs libllama alone.
    SKBUILD_BUILD_DIR=$source-build SKBUILD_BUILD_TARGETS=llama SKBUILD_INSTALL_COMPONENTS=none \
        CMAKE_ARGS="-DLLAMA_COMMITLLM=ON -DCMAKE_PREFIX_PATH=$root/build/prefix -DLLAVA_BUILD=OFF" "$source-venv/bin/pip" install -q "${source}[server]"
    LLAMA_CPP_LIB_PATH=$source-build/bin serve "$source-venv/bin/python" -m llama_cpp.server --model "$model" --commitllm python --commitllm_ring 256
    "$root/build/sdks/bin/python" "$root/tests/packages/python_server.py" "$root/build/bin/commitllm" "$url" "$(free_port)"
}

"$root/build/bin/commitllm" keygen "$model" -o key >/dev/null
serve "$root/build/bin/llama-server" -m "$model" --commitllm state --commitllm-ring 256
(($#)) || set -- git crate verify-only arm python
for way; do
    echo "== $way"
    "try_$way"
done
