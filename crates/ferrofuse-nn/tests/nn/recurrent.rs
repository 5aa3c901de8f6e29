//! Recurrent networks against PyTorch's, and the size of their graphs.

use ferrofuse::{Array, Arrays, DType, ErrorKind, compile, random, stack, value_and_grad};
use ferrofuse_nn::{Gru, Lstm, Module, RecurrentOptions, ReluRnn, Rnn};

use crate::pytorch::{assert_near, recorded};

const F32: DType = DType::F32;

type Forward<M, const N: usize> = fn(&M, &Array, Option<&[Array; N]>) -> (Array, [Array; N]);

#[track_caller]
fn check<M: Module + Clone, const N: usize>(name: &str, network: M, forward: Forward<M, N>) {
    let case = recorded(name);
    let state: [Array; N] = std::array::from_fn(|part| case[["h", "c"][part]].clone());
    let input = (network.with(&recorded(&format!("{name}.module"))), case["x"].clone(), state);
    let differentiated = value_and_grad(|(network, x, state): &(M, Array, [Array; N])| {
        let (y, last) = forward(network, x, Some(state));
        let last = stack(&last, 0);
        (y.square().sum(..) + last.square().sum(..), y, last)
    });
    for ((_, y, last), (of_network, of_x, of_state)) in [differentiated(&input), compile(&differentiated).call(&input)]
    {
        assert_near(name, &y, &case["y"]);
        assert_near(name, &last, &case["last"]);
        let of_inputs = ["x", "h", "c"].map(str::to_owned).into_iter().zip([&of_x].into_iter().chain(&of_state));
        for (part, gradient) in of_network.parameters().into_iter().chain(of_inputs) {
            assert_near(&format!("the gradient of {name}.{part}"), gradient, &case[&format!("gradient.{part}")]);
        }
    }
}

#[test]
fn outputs_states_and_all_gradients() {
    let (key, options) = (random::key(0), RecurrentOptions::new());
    check("rnn", Rnn::random(&key, 3, 4, options, F32), Rnn::forward);
    check("relu_rnn", ReluRnn::random(&key, 3, 4, options.bias(false), F32), ReluRnn::forward);
    check("gru", Gru::random(&key, 3, 4, options.layers(2), F32), Gru::forward);
    check("lstm", Lstm::random(&key, 3, 4, options.layers(2).bidirectional(), F32), Lstm::forward);
}

#[test]
fn half_types_stay_and_misfits_are_refused() {
    let lstm = Lstm::random(&random::key(0), 3, 4, RecurrentOptions::new(), DType::BF16);
    let (x, state) = (Array::ones(&[2, 5, 3], DType::BF16), Array::zeros(&[1, 3, 4], DType::BF16));
    assert!(lstm.forward(&x, None).arrays().iter().all(|array| array.dtype() == DType::BF16));
    assert_eq!(lstm.forward(&Array::ones(&[2, 0, 3], DType::BF16), None).0.shape(), [2, 0, 4]);
    for result in [lstm.forward(&x.t(), None), lstm.forward(&x, Some(&[state.clone(), state]))] {
        for error in result.arrays().iter().map(|array| array.check().unwrap_err()) {
            assert_eq!((error.kind(), error.location().unwrap().file()), (ErrorKind::Shape, file!()));
        }
    }
}

/// The lines of the graphs that `FERROFUSE_DEBUG` shows for the gradient of an LSTM.
fn printed_lines(steps: usize) -> usize {
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", "recurrent::the_trace_does_not_grow_with_the_steps", "--nocapture"]);
    let output = child.env("FERROFUSE_DEBUG", "graph").env("LSTM_STEPS", steps.to_string()).output().unwrap();
    assert!(output.status.success());
    output.stderr.iter().filter(|&&byte| byte == b'\n').count()
}

#[test]
fn the_trace_does_not_grow_with_the_steps() {
    let Ok(steps) = std::env::var("LSTM_STEPS") else {
        let (short, long) = (printed_lines(100), printed_lines(1600));
        println!("{short} lines at 100 steps, {long} at 1,600");
        return assert!(short > 50 && short == long);
    };
    let lstm = Lstm::random(&random::key(0), 8, 16, RecurrentOptions::new(), F32);
    let x = Array::ones(&[2, steps.parse().unwrap(), 8], F32);
    let gradient = compile(value_and_grad(|(lstm, x): &(Lstm, Array)| lstm.forward(x, None).0.sum(..)));
    assert!(gradient.memory(&(lstm, x)).unwrap() > 0);
}
