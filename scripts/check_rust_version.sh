#!/usr/bin/env bash
# Type-checks the workspace with the oldest Rust that Cargo.toml allows.
#
# rustup installs that version if it can. Otherwise micromamba installs conda-forge's once, into target/oldest/rust.
set -euo pipefail
cd "$(dirname "$0")/.."

version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml).0
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$PWD/target}/oldest"
if rustup toolchain install "$version" --profile minimal --no-self-update; then
    export RUSTUP_TOOLCHAIN=$version
else
    prefix=$CARGO_TARGET_DIR/rust
    [ -d "$prefix" ] || micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "rust=$version"
    export PATH="$prefix/bin:$PATH"
    # conda-forge's Rust looks for its own linker to build macros and build scripts; the machine's will do.
    export "CARGO_TARGET_$(rustc --print host-tuple | tr 'a-z-' 'A-Z_')_LINKER=cc"
fi

rustc --version | grep --fixed-strings "rustc $version"
cargo check --locked --workspace --all-features
echo "The workspace checks with Rust $version."
