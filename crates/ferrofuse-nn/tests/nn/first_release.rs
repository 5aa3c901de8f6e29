//! A module and an optimizer that the first release saved still load. See `scripts/make_release_fixtures.sh`.

use std::path::{Path, PathBuf};

use ferrofuse::{Array, DType, eval, io};
use ferrofuse_nn::optim::{AdamW, Optimizer, Schedule};
use ferrofuse_nn::{Linear, Module};

use crate::pytorch::assert_near;

fn saved(name: &str, step: usize) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/first-release/{name}-{step}.safetensors"))
}

#[test]
fn training_resumes_to_the_state_that_it_reached_then() {
    let mut model = vec![Linear::zeros(2, 3, true, DType::BF16), Linear::zeros(3, 2, true, DType::F32)];
    let mut optimizer = Optimizer::new(AdamW::new(), Schedule::cosine(0.05, 8), &model);
    model.load(saved("model", 3)).unwrap();
    optimizer.load(saved("optimizer", 3)).unwrap();
    for _ in 3..6 {
        let loss = optimizer.step(&mut model, |model| {
            let squares = model.parameters().into_iter().map(|(_, array)| array.astype(DType::F32).square().sum(..));
            squares.fold(Array::scalar(0.0f32), |sum, square| sum + square) * 0.5
        });
        eval(&(&loss, &optimizer, &model)).unwrap();
    }
    for (file, arrays) in [("model", model.parameters()), ("optimizer", optimizer.parameters())] {
        for (name, expected) in io::load_safetensors(saved(file, 6)).unwrap() {
            let (_, actual) = arrays.iter().find(|(known, _)| *known == name).unwrap();
            assert_near(&name, &actual.astype(DType::F32), &expected.astype(DType::F32));
        }
    }
}
