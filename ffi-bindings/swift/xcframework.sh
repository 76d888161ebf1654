#!/usr/bin/env bash
# Builds CCommitLLM.xcframework, verify-only, beside Package.swift, which then uses it.
# It needs Xcode and rustup. It is untested.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd) work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$here/../.."
export IPHONEOS_DEPLOYMENT_TARGET=16.0 MACOSX_DEPLOYMENT_TARGET=13.0

mkdir "$work/headers" && cp include/commitllm.h "$work/headers"
echo 'module CCommitLLM { header "commitllm.h" export * }' >"$work/headers/module.modulemap"

libraries=()
for targets in aarch64-apple-ios "aarch64-apple-ios-sim x86_64-apple-ios" "aarch64-apple-darwin x86_64-apple-darwin"; do
    archives=() slice=$work/${targets%% *}
    for target in $targets; do
        rustup target add "$target"
        cargo build --release --locked -p commitllm-capi --no-default-features --target "$target"
        archives+=("${CARGO_TARGET_DIR:-target}/$target/release/libcommitllm.a")
    done
    mkdir "$slice" && lipo -create "${archives[@]}" -output "$slice/libcommitllm.a"
    libraries+=(-library "$slice/libcommitllm.a" -headers "$work/headers")
done
rm -rf "$here/CCommitLLM.xcframework"
xcodebuild -create-xcframework "${libraries[@]}" -output "$here/CCommitLLM.xcframework"
