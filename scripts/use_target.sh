# shellcheck shell=bash
# `source use_target.sh TARGET FOLDER` makes `cargo --target TARGET` work. If the current Rust lacks that target,
# micromamba installs conda-forge's Rust and standard library into FOLDER, once, and they go on the PATH.

if [ ! -d "$(rustc --print target-libdir --target "$1")" ]; then
    if [ ! -d "$2/lib/rustlib/$1" ]; then
        if ! command -v micromamba >/dev/null; then
            echo "Rust has no $1 here: run \`rustup target add $1\`, or install micromamba" >&2
            exit 1
        fi
        micromamba create --yes --quiet --prefix "$2" --channel conda-forge rust=1.94.0 "rust-std-$1=1.94.0"
    fi
    export PATH="$2/bin:$PATH"
    # conda-forge's Rust looks for its own linker to build macros and build scripts; the machine's will do.
    export "CARGO_TARGET_$(rustc --print host-tuple | tr 'a-z-' 'A-Z_')_LINKER=cc"
fi
