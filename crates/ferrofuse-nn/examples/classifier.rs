//! Trains a small convolutional network to tell four directions of noisy stripes apart. It makes its own images.

use std::f64::consts::{FRAC_PI_4, TAU};

use ferrofuse::{Array, DType, Result, compile_stateful, random, shape};
use ferrofuse_nn::activations::relu;
use ferrofuse_nn::losses::{CrossEntropyOptions, cross_entropy};
use ferrofuse_nn::optim::{AdamW, Optimizer, Schedule};
use ferrofuse_nn::{BatchNorm, Conv2d, Linear, Module, Pool};

const SIDE: usize = 12;
const CLASSES: usize = 4;
const CHANNELS: usize = 16;
const STEPS: usize = 200;

#[derive(Clone, Module)]
struct Classifier {
    conv: Conv2d,
    norm: BatchNorm,
    head: Linear,
}

impl Classifier {
    fn random(key: &Array) -> Classifier {
        let [for_conv, for_head] = random::split(key);
        Classifier {
            conv: Conv2d::random(&for_conv, 1, CHANNELS, [3, 3], false, DType::F32),
            norm: BatchNorm::new(CHANNELS, 1e-5, 0.1, DType::F32),
            head: Linear::random(&for_head, CHANNELS, CLASSES, true, DType::F32),
        }
    }

    fn logits(&self, features: &Array) -> Array {
        self.head.forward(&Pool::max([2, 2]).forward(&relu(features)).mean([1, 2]))
    }
}

/// Images `[count, SIDE, SIDE, 1]` and the direction of each.
fn stripes(key: &Array, count: usize) -> (Array, Array) {
    let [for_labels, for_phases, for_noise] = random::split(key);
    let labels = random::randint(&for_labels, &[count], 0..CLASSES as i32);
    let angles = labels.reshape(&[-1, 1, 1, 1]) * FRAC_PI_4;
    let (rows, columns) = (Array::arange(SIDE).reshape(&[-1, 1, 1]), Array::arange(SIDE).reshape(&[-1, 1]));
    let phases = random::uniform(&for_phases, angles.shape(), DType::F32) * TAU;
    let waves = ((rows * angles.sin() + columns * angles.cos()) * 1.3 + phases).sin();
    (waves + random::normal(&for_noise, shape![count, SIDE, SIDE, 1], DType::F32), labels)
}

fn main() -> Result<()> {
    let [for_model, for_training, for_test] = random::split(&random::key(0));
    let model = Classifier::random(&for_model);
    let mut state = (Optimizer::new(AdamW::new(), Schedule::cosine(0.02, STEPS), &model), model);

    let step = compile_stateful(|(optimizer, model): &mut (Optimizer, Classifier), key: &Array| {
        let (images, labels) = stripes(&random::fold_in(key, optimizer.steps()), 64);
        let (loss, statistics) = optimizer.step(model, |model| {
            let (features, statistics) = model.norm.forward_training(&model.conv.forward(&images));
            (cross_entropy(&model.logits(&features), &labels, &CrossEntropyOptions::new()), statistics)
        });
        model.norm.track(&statistics);
        loss
    });
    for number in 1..=STEPS {
        let loss = step.call(&mut state, &for_training).item::<f32>()?;
        if number == 1 || number % 50 == 0 {
            println!("step {number:3}: loss {loss:.4}");
        }
    }

    let (model, (images, labels)) = (&state.1, stripes(&for_test, 1000));
    let guesses = model.logits(&model.norm.forward(&model.conv.forward(&images))).argmax(-1);
    println!("right on {:.1}% of new images", guesses.equal(&labels).mean(..).item::<f32>()? * 100.0);
    Ok(())
}
