//! An error in a layer, a loss or an optimizer names the caller's line.

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, DType, random};
use ferrofuse_nn::losses::{self, CrossEntropyOptions, Reduction, cross_entropy, cross_entropy_in_chunks};
use ferrofuse_nn::optim::{Muon, Optimizer, Sgd, clip_grad_norm};
use ferrofuse_nn::{
    BatchNorm, Conv1d, Dropout, Embedding, GroupNorm, InstanceNorm, LayerNorm, Linear, MultiHeadAttention, Pool,
    RmsNorm, Sequential, activations,
};

const F32: DType = DType::F32;

fn ones(shape: &[usize]) -> Array {
    Array::ones(shape, F32)
}

#[track_caller]
fn assert_fails_here(array: Array) {
    assert_fails_at(array, std::panic::Location::caller().line());
}

#[track_caller]
fn assert_fails_at(array: Array, line: u32) {
    let error = array.check().unwrap_err();
    assert_eq!(error.location().map(|at| (at.file(), at.line())), Some((file!(), line)), "{error}");
}

#[test]
fn layers_name_the_callers_line() {
    let (x, flat, options) = (ones(&[2, 3, 5]), ones(&[3, 4]), AttentionOptions::new());
    let attention = MultiHeadAttention::random(&random::key(0), 4, 2, true, F32);
    assert_fails_here(attention.forward(&x, &x, &x, &options));
    assert_fails_here(attention.forward(&flat, &flat, &flat, &options));
    assert_fails_here(attention.forward(&ones(&[1, 2, 4]), &ones(&[1, 3, 4]), &ones(&[1, 5, 4]), &options));
    assert_fails_here(BatchNorm::new(4, 1e-5, 0.1, F32).forward(&x));
    assert_fails_here(BatchNorm::new(4, 1e-5, 0.1, F32).forward_training(&x).0);
    assert_fails_here(BatchNorm::new(4, 1e-5, 0.1, F32).forward_training(&ones(&[1, 4])).0);
    assert_fails_here(GroupNorm::new(2, 4, 1e-5, F32).forward(&x));
    assert_fails_here(InstanceNorm::new(1e-5).forward(&flat));
    assert_fails_here(Sequential::new().then(Linear::zeros(4, 4, true, F32)).forward(&x));
    assert_fails_here(LayerNorm::new(4, 1e-5, F32).forward(&x));
    assert_fails_here(RmsNorm::new(4, 1e-5, F32).forward(&x));
    assert_fails_here(Pool::max([4]).forward(&x));
    assert_fails_here(Dropout::new(0.5).forward(&x, &x));
    assert_fails_here(Linear::zeros(4, 4, true, F32).forward(&x));
    assert_fails_here(Embedding::zeros(4, 4, F32).forward(&x));
    assert_fails_here(Conv1d::new(ones(&[2, 1, 5]), Some(ones(&[7]))).forward(&x));
    assert_fails_here(activations::glu(&x));
}

#[test]
fn losses_and_optimizers_name_the_callers_line() {
    let (x, y, options) = (ones(&[2, 3]), ones(&[3]), CrossEntropyOptions::new());
    assert_fails_here(losses::mse(&x, &y, Reduction::Mean));
    assert_fails_here(losses::huber(&x, &x, 0.0, Reduction::Mean));
    assert_fails_here(losses::cosine(&x, &y, Reduction::Mean));
    assert_fails_here(losses::cosine_embedding(&x, &x, &y, 0.0, Reduction::Mean));
    assert_fails_here(cross_entropy(&x, &ones(&[2, 1]), &options));
    assert_fails_here(Optimizer::new(Muon::new(), 0.1, &y).step(&mut y.clone(), |y| y.sum(..)));
    assert_fails_here(losses::l1(&x, &y, Reduction::Mean));
    assert_fails_here(losses::binary_cross_entropy(&x, &y, Reduction::Mean));
    assert_fails_here(losses::kl_divergence(&x, &y, Reduction::Mean));
    assert_fails_here(cross_entropy(&x, &Array::arange(3), &options));
    assert_fails_here(cross_entropy(&x, &Array::arange(2), &options.clone().mask(&y)));
    assert_fails_here(cross_entropy_in_chunks(Array::clone, &x, &Array::arange(3), &options));
    assert_fails_here(clip_grad_norm(&x, -1.0).0);
    assert_fails_here(Optimizer::new(Sgd::new().momentum(0.9), 0.1, &y).step(&mut x.clone(), |x| x.sum(..)));
}

#[test]
fn an_error_from_before_the_call_keeps_its_line() {
    let (table, line) = (ones(&[2, 3]).reshape(&[4, 4]), line!());
    assert_fails_at(Embedding::new(table).forward(&Array::arange(2)), line);

    let (head, line) = (|rows: &Array| rows.matmul(&ones(&[7, 7])), line!());
    let loss = cross_entropy_in_chunks(head, &ones(&[2, 3]), &Array::arange(2), &CrossEntropyOptions::new());
    assert_fails_at(loss, line);
}
