//! The shards of a linear layer make up the whole, however its weight is stored.

use ferrofuse::{Array, DType, concatenate, distributed, random, s};
use ferrofuse_nn::{Linear, Lora, Weight};

fn noise(seed: u64, shape: &[usize]) -> Array {
    random::uniform(&random::key(seed), shape, DType::F32) - 0.5
}

fn weights() -> [(Weight, usize); 3] {
    let dense = noise(0, &[6, 384]);
    let packed = Weight::from(dense.quantize(4, 32));
    // Two runs of 16 columns fill a block, and each of those comes with the two others of its row of the grid.
    [(dense.into(), 1), (packed.clone(), 32), (packed.with_columns_transposed(8, 3), 96)]
}

fn adapted(weight: Weight, bias: Option<Array>) -> Linear {
    let mut layer = Linear::new(weight, bias);
    layer.adapt(Lora::new(noise(1, &[2, 384]), noise(2, &[6, 2]), 0.5)).unwrap();
    layer
}

#[track_caller]
fn assert_close(actual: &Array, expected: &Array) {
    let error = (actual - expected).abs().max(..).item::<f32>().unwrap();
    assert!(error < 1e-4, "they differ by {error}");
}

#[test]
fn shards_of_the_outputs_join_to_the_whole() {
    let x = noise(3, &[2, 384]);
    for (weight, _) in weights() {
        let whole = adapted(weight, Some(noise(4, &[6])));
        let (mut shard, all) = (whole.clone(), whole.forward(&x));
        shard.keep_outputs([4..6, 0..1]);
        assert_close(&shard.forward(&x), &concatenate(&[all.slice(s![.., 4..]), all.slice(s![.., ..1])], 1));
    }
}

#[test]
fn shards_of_the_inputs_add_up_to_the_whole() {
    let (alone, x) = (distributed::init().unwrap(), noise(3, &[2, 384]));
    for (weight, alignment) in weights() {
        let whole = adapted(weight, None);
        assert_eq!(whole.input_alignment(), alignment);
        let output = |start: usize, end: usize| {
            let mut shard = whole.clone();
            shard.keep_inputs(start..end, &alone);
            shard.forward(&x.slice(s![.., start..end]))
        };
        assert_close(&(output(0, 96) + output(96, 384)), &whole.forward(&x));
        assert_eq!(output(0, 48).check().is_ok(), alignment == 1);
    }
}
