#!/usr/bin/env bash
# Installs the libraries, the header, and the files for pkg-config and CMake.
#
#   install.sh ARCHIVE PREFIX      ARCHIVE is cargo's libcommitllm.a. DESTDIR, CC, AR and OBJCOPY work as usual.
set -euo pipefail
archive=$1 prefix=$(realpath -ms "$2") root=$(cd "$(dirname "$0")/.." && pwd)
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$root/Cargo.toml")
lib=${DESTDIR:-}$prefix/lib work=$(mktemp -d) soname=libcommitllm.so.${version%.*}
trap 'rm -rf "$work"' EXIT

# One object in which only cl_ symbols are global, so that it links beside any other Rust library.
mapfile -t roots < <(grep -o '\bcl_[a-z_]*(' "$root/include/commitllm.h" | sed 's/^/-Wl,-u,/; s/($//')
"${CC:-cc}" -r -nostdlib -Wl,--gc-sections,--force-group-allocation "${roots[@]}" "$archive" -o "$work/commitllm.o"
"${OBJCOPY:-objcopy}" -w --keep-global-symbol='cl_*' --strip-debug -R .llvmbc -R .llvmcmd "$work/commitllm.o"
# The functions that a verify-only build lacks stay out of its symbols.
"${OBJCOPY:-objcopy}" --strip-unneeded "$work/commitllm.o"
"${AR:-ar}" crs "$work/libcommitllm.a" "$work/commitllm.o"
"${CC:-cc}" -shared -s "-Wl,-soname,$soname,--gc-sections,-z,defs" "$work/commitllm.o" -lpthread -ldl -lm -o "$work/$soname"

for file in commitllm.pc commitllm-static.pc commitllmConfig.cmake commitllmConfigVersion.cmake; do
    text=$(<"$root/packaging/$file")
    text=${text//@PREFIX@/"${prefix// /\\ }"}
    echo "${text//@VERSION@/$version}" >"$work/$file"
done
install -D -m 644 -t "$lib" "$work/libcommitllm.a" "$work/$soname"
ln -sf "$soname" "$lib/libcommitllm.so"
install -D -m 644 -t "$lib/../include" "$root/include/commitllm.h"
install -D -m 644 -t "$lib/pkgconfig" "$work"/*.pc
install -D -m 644 -t "$lib/cmake/commitllm" "$work"/*.cmake
