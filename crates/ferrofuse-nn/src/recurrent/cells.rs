//! The cells: what one step of each kind of recurrent network computes.

use std::fmt::Debug;

use ferrofuse::Array;

use crate::activations::relu;

/// One step of a network whose state is `N` arrays, of which the first is `h`.
pub trait Cell<const N: usize>: Clone + Debug + 'static {
    const NAME: &'static str;
    /// The rows of a weight for each hidden unit.
    const GATES: usize;
    /// Whether a step needs only the sum of `from_input` and `from_state`.
    const SUMS_PROJECTIONS: bool = true;

    /// The next state, from the projections of the input and of `h`.
    fn step(from_input: &Array, from_state: &Array, state: &[Array; N]) -> [Array; N];
}

#[derive(Clone, Debug)]
pub struct TanhCell;

impl Cell<1> for TanhCell {
    const NAME: &'static str = "Rnn::forward";
    const GATES: usize = 1;

    fn step(from_input: &Array, from_state: &Array, _: &[Array; 1]) -> [Array; 1] {
        [(from_input + from_state).tanh()]
    }
}

#[derive(Clone, Debug)]
pub struct ReluCell;

impl Cell<1> for ReluCell {
    const NAME: &'static str = "ReluRnn::forward";
    const GATES: usize = 1;

    fn step(from_input: &Array, from_state: &Array, _: &[Array; 1]) -> [Array; 1] {
        [relu(&(from_input + from_state))]
    }
}

#[derive(Clone, Debug)]
pub struct GruCell;

impl Cell<1> for GruCell {
    const NAME: &'static str = "Gru::forward";
    const GATES: usize = 3;
    const SUMS_PROJECTIONS: bool = false;

    fn step(from_input: &Array, from_state: &Array, [h]: &[Array; 1]) -> [Array; 1] {
        let ([x_reset, x_update, x_new], [h_reset, h_update, h_new]) = (from_input.split(-1), from_state.split(-1));
        let (reset, update) = ((x_reset + h_reset).sigmoid(), (x_update + h_update).sigmoid());
        let new = (x_new + reset * h_new).tanh();
        [&new + update * (h - &new)]
    }
}

#[derive(Clone, Debug)]
pub struct LstmCell;

impl Cell<2> for LstmCell {
    const NAME: &'static str = "Lstm::forward";
    const GATES: usize = 4;

    fn step(from_input: &Array, from_state: &Array, [_, c]: &[Array; 2]) -> [Array; 2] {
        let [input, forget, candidate, output] = (from_input + from_state).split(-1);
        let c = forget.sigmoid() * c + input.sigmoid() * candidate.tanh();
        [output.sigmoid() * c.tanh(), c]
    }
}
