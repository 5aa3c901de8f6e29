//! Trains a small transformer from scratch to sort digits: it reads eight, and writes them in order, one by one.

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, DType, Result, compile_stateful, concatenate, random, s};
use ferrofuse_nn::activations::gelu;
use ferrofuse_nn::losses::{CrossEntropyOptions, cross_entropy};
use ferrofuse_nn::optim::{AdamW, Optimizer, Schedule};
use ferrofuse_nn::{Embedding, LayerNorm, Linear, Module, MultiHeadAttention};

const DIGITS: usize = 8;
const WIDTH: usize = 48;
const STEPS: usize = 400;
const F32: DType = DType::F32;

#[derive(Clone, Module)]
struct Block {
    attention_norm: LayerNorm,
    attention: MultiHeadAttention,
    mlp_norm: LayerNorm,
    up: Linear,
    down: Linear,
}

impl Block {
    fn random(key: &Array) -> Block {
        let [attention, up, down] = random::split(key);
        Block {
            attention_norm: LayerNorm::new(WIDTH, 1e-5, F32),
            attention: MultiHeadAttention::random(&attention, WIDTH, 3, false, F32),
            mlp_norm: LayerNorm::new(WIDTH, 1e-5, F32),
            up: Linear::random(&up, WIDTH, 4 * WIDTH, true, F32),
            down: Linear::random(&down, 4 * WIDTH, WIDTH, true, F32),
        }
    }

    fn forward(&self, x: &Array) -> Array {
        let normed = self.attention_norm.forward(x);
        let x = x + self.attention.forward(&normed, &normed, &normed, &AttentionOptions::new().causal());
        &x + self.down.forward(&gelu(&self.up.forward(&self.mlp_norm.forward(&x))))
    }
}

#[derive(Clone, Module)]
struct Transformer {
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
}

impl Transformer {
    fn random(key: &Array) -> Transformer {
        let [tokens, positions, blocks @ ..] = random::split::<4>(key);
        Transformer {
            tokens: Embedding::random(&tokens, 10, WIDTH, F32),
            positions: Embedding::random(&positions, 2 * DIGITS, WIDTH, F32),
            blocks: blocks.iter().map(Block::random).collect(),
            norm: LayerNorm::new(WIDTH, 1e-5, F32),
        }
    }

    /// From tokens `[batch, length]` to the logits of the token after each.
    fn forward(&self, tokens: &Array) -> Array {
        let embedded = self.tokens.forward(tokens) + self.positions.forward(&Array::arange(tokens.dim(1)));
        self.tokens.as_linear(&self.norm.forward(&self.blocks.iter().fold(embedded, |x, block| block.forward(&x))))
    }

    /// The most likely answer to each row of digits.
    fn answer(&self, digits: &Array) -> Array {
        let extend =
            |tokens: Array, _| concatenate(&[&tokens, &self.forward(&tokens).slice(s![.., -1..]).argmax(-1)], 1);
        (0..DIGITS).fold(digits.clone(), extend).slice(s![.., DIGITS..])
    }
}

fn main() -> Result<()> {
    let [for_model, for_training, for_test] = random::split(&random::key(0));
    let model = Transformer::random(&for_model);
    let optimizer = Optimizer::new(AdamW::new(), Schedule::cosine(5e-3, STEPS).warm_up(20), &model).clip_norm(1.0);
    let mut state = (optimizer, model);

    let step = compile_stateful(|(optimizer, model): &mut (Optimizer, Transformer), key: &Array| {
        let digits = random::randint(&random::fold_in(key, optimizer.steps()), &[32, DIGITS], 0..10);
        let text = concatenate(&[&digits, &digits.sort(-1)], 1);
        let answers_only = CrossEntropyOptions::new().mask(&Array::arange(2 * DIGITS - 1).greater_equal(DIGITS - 1));
        let (inputs, targets) = (text.slice(s![.., ..-1]), text.slice(s![.., 1..]));
        optimizer.step(model, |model| cross_entropy(&model.forward(&inputs), &targets, &answers_only))
    });
    for number in 1..=STEPS {
        let loss = step.call(&mut state, &for_training).item::<f32>()?;
        if number == 1 || number % 100 == 0 {
            println!("step {number:3}: loss {loss:.4}");
        }
    }

    let digits = random::randint(&for_test, &[200, DIGITS], 0..10);
    let answers = state.1.answer(&digits);
    let right = answers.equal(digits.sort(-1)).all(-1).mean(..).item::<f32>()?;
    println!("{:?} -> {:?}", digits.slice(s![0]).to_vec::<i32>()?, answers.slice(s![0]).to_vec::<i32>()?);
    println!("sorted {:.1}% of new lists", right * 100.0);
    Ok(())
}
