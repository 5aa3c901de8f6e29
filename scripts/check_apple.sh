#!/usr/bin/env bash
# Type-checks the library crates for Apple silicon, Metal included, on any machine. Nothing is linked or run.
#
# It uses the current Rust if that has the target (`rustup target add aarch64-apple-darwin`). Otherwise micromamba
# installs conda-forge's Rust and standard library once, into $FERROFUSE_APPLE_RUST (default: target/apple/rust).
set -euo pipefail
cd "$(dirname "$0")/.."

target=aarch64-apple-darwin
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$PWD/target}/apple"

if [ ! -d "$(rustc --print target-libdir --target "$target")" ]; then
    toolchain="${FERROFUSE_APPLE_RUST:-$CARGO_TARGET_DIR/rust}"
    if [ ! -d "$toolchain/lib/rustlib/$target" ]; then
        if ! command -v micromamba >/dev/null; then
            echo "Rust has no $target here: run \`rustup target add $target\`, or install micromamba" >&2
            exit 1
        fi
        micromamba create --yes --quiet --prefix "$toolchain" --channel conda-forge rust=1.94.0 "rust-std-$target=1.94.0"
    fi
    export PATH="$toolchain/bin:$PATH"
    # conda-forge's Rust looks for its own linker to build macros and build scripts; the machine's will do.
    host="$(rustc --print host-tuple | tr 'a-z-' 'A-Z_')"
    export "CARGO_TARGET_${host}_LINKER=cc"
fi

crates=(ferrofuse-ir ferrofuse-cpu ferrofuse-wgpu ferrofuse ferrofuse-nn ferrofuse-lm)
cargo check --locked --target "$target" "${crates[@]/#/--package=}" --features ferrofuse/wgpu,ferrofuse/cuda
echo "The library crates check for $target."
