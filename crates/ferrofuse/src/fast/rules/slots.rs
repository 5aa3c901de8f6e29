//! The delta rule on states in slots, as the plain rule between a gather and a scatter.

use crate::{Array, Result, r#where};

/// Which state each sequence has.
pub(crate) struct Slots {
    /// `[batch]`. Any that is out of range is past the end, since a negative one would count from there.
    slots: Array,
    /// `[batch, 1, 1, 1]`.
    has_state: Array,
}

impl Slots {
    pub fn new(slots: &Array, states: &Array) -> Slots {
        let has_state = slots.greater_equal(0) & slots.less(states.dim(0));
        Slots { slots: r#where(&has_state, slots, states.dim(0)), has_state: has_state.reshape(&[-1, 1, 1, 1]) }
    }

    /// The outputs and all states, given the `rule` from each sequence's own state to its output and its next state.
    pub fn apply(&self, states: &Array, rule: impl FnOnce(Array) -> Result<[Array; 2]>) -> Result<[Array; 2]> {
        let [out, own] = rule(self.gather(states))?;
        Ok([self.masked(&out), self.scatter(states, &own)])
    }

    /// The gradients of `[q, k, v, g, beta, states]`, given the `vjp` of that rule.
    pub fn vjp(
        &self,
        inputs: &[Array],
        [dout, dstates]: [&Array; 2],
        vjp: impl FnOnce(&[Array], [&Array; 2]) -> Result<Vec<Option<Array>>>,
    ) -> Result<Vec<Option<Array>>> {
        let own = [&inputs[..5], &[self.gather(&inputs[5])]].concat();
        let mut gradients = vjp(&own, [&self.masked(dout), &self.gather(dstates)])?;
        gradients[5] = gradients[5].take().map(|down| self.scatter(dstates, &down));
        gradients.push(None);
        Ok(gradients)
    }

    fn masked(&self, x: &Array) -> Array {
        r#where(&self.has_state, x, 0.0)
    }

    fn gather(&self, states: &Array) -> Array {
        self.masked(&states.take(&self.slots, 0))
    }

    fn scatter(&self, states: &Array, own: &Array) -> Array {
        states.put(0, &[&self.slots.reshape(&[-1, 1, 1, 1])], own)
    }
}
