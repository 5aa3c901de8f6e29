#!/bin/sh
# Writes the stored data with which the tests check that files of the first release still load, and what that release
# computed from it. The argument is a checkout of commit 6f2d40d in which `cargo build --release` has run.
# The fixtures stand for users' files, so never write them with newer code.
set -eu
release=$(cd "${1:?usage: make_release_fixtures.sh CHECKOUT}" && pwd)
crates=$(cd "$(dirname "$0")/../crates" && pwd)
lm=$crates/ferrofuse-lm/tests/fixtures/first-release
nn=$crates/ferrofuse-nn/tests/fixtures/first-release
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
rm -rf "$lm" "$nn"
mkdir -p "$lm" "$nn"
export FERROFUSE_DEVICE=cpu

cd "$release/crates/ferrofuse-lm/tests/fixtures"
ferrofuse=$release/target/release/ferrofuse
finetune() {
    "$ferrofuse" finetune chat --data fact.jsonl --dtype f32 --batch 2 --rank 1 --learning-rate 0.01 --json "$@"
}
finetune --steps 2 --out "$lm/run"
rm "$lm/run/.lock"
finetune --steps 5 --out "$scratch/run" > "$lm/five-steps.json"
"$ferrofuse" logits chat --adapter "$lm/run" --dtype f32 --tokens 5,9,200,3 --out "$lm/adapter-logits.npy"
"$ferrofuse" convert gguf/hybrid-Q8_0.gguf --bits 4 --group-size 32 --out "$lm/converted"
"$ferrofuse" logits "$lm/converted" --dtype f32 --tokens 5,9,200,3 --out "$lm/converted-logits.npy"

cat > "$scratch/train.rs" <<'RUST'
use ferrofuse::{Array, DType, Result, eval, random};
use ferrofuse_nn::optim::{AdamW, Optimizer, Schedule};
use ferrofuse_nn::{Linear, Module};

fn main() -> Result<()> {
    let [first, second] = random::split(&random::key(0));
    let mut model = vec![Linear::random(&first, 2, 3, true, DType::BF16), Linear::random(&second, 3, 2, true, DType::F32)];
    let mut optimizer = Optimizer::new(AdamW::new(), Schedule::cosine(0.05, 8), &model);
    for step in 1..=6 {
        // A loss whose gradient is exact in any float type: the parameter itself.
        let loss = optimizer.step(&mut model, |model| {
            let squares = model.parameters().into_iter().map(|(_, array)| array.astype(DType::F32).square().sum(..));
            squares.fold(Array::scalar(0.0f32), |sum, square| sum + square) * 0.5
        });
        eval(&(&loss, &optimizer, &model))?;
        if step % 3 == 0 {
            model.save(format!("model-{step}.safetensors"))?;
            optimizer.save(format!("optimizer-{step}.safetensors"))?;
        }
    }
    Ok(())
}
RUST
deps=$release/target/release/deps
rustc --edition 2024 -L "$deps" --extern ferrofuse="$(ls "$deps"/libferrofuse-*.rlib)" \
    --extern ferrofuse_nn="$(ls "$deps"/libferrofuse_nn-*.rlib)" -o "$scratch/train" "$scratch/train.rs"
cd "$nn"
"$scratch/train"
