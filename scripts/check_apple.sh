#!/usr/bin/env bash
# Type-checks the library crates for Apple silicon, Metal included, on any machine. Nothing is linked or run.
#
# It uses the current Rust if that has the target (`rustup target add aarch64-apple-darwin`). Otherwise micromamba
# installs conda-forge's Rust and standard library once, into $FERROFUSE_APPLE_RUST (default: target/apple/rust).
set -euo pipefail
cd "$(dirname "$0")/.."

target=aarch64-apple-darwin
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$PWD/target}/apple"
source scripts/use_target.sh "$target" "${FERROFUSE_APPLE_RUST:-$CARGO_TARGET_DIR/rust}"

crates=(ferrofuse-ir ferrofuse-cpu ferrofuse-wgpu ferrofuse ferrofuse-nn ferrofuse-lm)
cargo check --locked --target "$target" "${crates[@]/#/--package=}" --features ferrofuse/wgpu,ferrofuse/cuda
echo "The library crates check for $target."
