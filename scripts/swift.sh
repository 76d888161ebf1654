#!/usr/bin/env bash
# Runs `swift ARGUMENT...` from the Debian root that `make test` puts in the cache, with this checkout and /tmp in view.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd -P)
root=$(realpath "$checkout/build/swift")
if [[ ${1:-} != --inside ]]; then
    exec unshare --map-root-user --mount "$0" --inside "$@"
fi
for folder in /dev /proc /tmp "$checkout"; do
    mkdir -p "$root$folder" && mount --rbind "$folder" "$root$folder"
done
exec chroot "$root" env -C "$(pwd -P)" PATH=/usr/libexec/swift/bin:/usr/bin swift "${@:2}"
