#!/usr/bin/env bash
# Runs the CPU back end's tests for 64-bit Arm, and so its NEON kernels, on an x86 Linux machine. Arguments go to the tests.
#
# It needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross. It uses the current Rust if that has the
# target. Otherwise micromamba installs conda-forge's once, into $FERROFUSE_ARM_RUST (default: target/arm/rust).
set -euo pipefail
cd "$(dirname "$0")/.."

if ! command -v qemu-aarch64 >/dev/null || ! command -v aarch64-linux-gnu-gcc >/dev/null; then
    echo "run \`apt-get install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross\` first" >&2
    exit 1
fi

target=aarch64-unknown-linux-gnu
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$PWD/target}/arm"
source scripts/use_target.sh "$target" "${FERROFUSE_ARM_RUST:-$CARGO_TARGET_DIR/rust}"

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu"
cargo test --locked --target "$target" --package ferrofuse-cpu --lib --test cpu -- "$@"
