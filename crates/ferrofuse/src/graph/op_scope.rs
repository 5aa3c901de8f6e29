//! The frame around every op: it passes failed inputs on, sets the current device, and attributes errors to the caller.

use std::panic::Location;

use super::Node;
use super::origin::{Origin, OriginGuard};
use crate::runtime::DeviceGuard;
use crate::{Array, Error, Result};

/// An op whose body is running.
///
/// [`Array::op`] is compiled once for each of hundreds of closures, so all of its work is in these functions.
struct OpScope<'a> {
    name: &'static str,
    inputs: &'a [&'a Array],
    location: &'static Location<'static>,
    /// No node that the body makes has a lower id.
    first_id: u64,
    _device: Option<DeviceGuard>,
    _origin: Option<OriginGuard>,
}

impl<'a> OpScope<'a> {
    /// The error is the first input that has failed.
    #[track_caller]
    #[inline(never)]
    fn enter(name: &'static str, inputs: &'a [&'a Array]) -> Result<OpScope<'a>, Array> {
        if let Some(&failed) = inputs.iter().find(|input| input.0.error.is_some()) {
            return Err(failed.clone());
        }
        let location = Location::caller();
        Ok(OpScope {
            name,
            inputs,
            location,
            first_id: Node::peek_id(),
            _device: inputs.first().map(|input| input.0.device.stream_in_use().into_current()),
            _origin: Origin::enter_op(name, location),
        })
    }

    #[inline(never)]
    fn finish(self, built: Result<Array>) -> Array {
        match built {
            Ok(array) => match &array.0.error {
                None => array,
                Some(error) => self.fail(error.clone()),
            },
            Err(error) => self.fail(error),
        }
    }

    /// A failed array. Its error is this op's, unless it is from before the op began.
    #[cold]
    fn fail(&self, error: Error) -> Array {
        if error.predates(self.first_id) {
            return Array::failed(error);
        }
        let operands: Vec<String> = self.inputs.iter().map(|x| format!("{}{:?}", x.dtype(), x.shape())).collect();
        Array::failed(error.in_call(self.name, operands.join(", "), self.location))
    }
}

impl Array {
    /// Runs the body of an op, a layer or a loss, with the first input's device as the current one.
    ///
    /// An input that has failed comes back as it is, and any other array that had failed before keeps its error. A
    /// failure in `build`, or in an op that it calls, is reported as this op's, at the caller's line.
    ///
    /// ```
    /// # use ferrofuse::{Array, DType};
    /// #[track_caller]
    /// fn gram(x: &Array, y: &Array) -> Array {
    ///     Array::op("gram", &[x, y], || Ok(x.matmul(&y.t())))
    /// }
    ///
    /// let error = gram(&Array::ones(&[2, 3], DType::F32), &Array::ones(&[2, 4], DType::F32)).check().unwrap_err();
    /// assert_eq!((error.op(), error.location().unwrap().line()), (Some("gram"), line!() - 1));
    /// ```
    #[track_caller]
    pub fn op(name: &'static str, inputs: &[&Array], build: impl FnOnce() -> Result<Array>) -> Array {
        match OpScope::enter(name, inputs) {
            Ok(scope) => scope.finish(build()),
            Err(failed) => failed,
        }
    }

    /// [`Array::op`] for an op with several results. If one fails, all do.
    #[track_caller]
    pub(crate) fn ops<const N: usize>(
        name: &'static str,
        inputs: &[&Array],
        build: impl FnOnce() -> Result<[Array; N]>,
    ) -> [Array; N] {
        match OpScope::enter(name, inputs) {
            Ok(scope) => finish_all(scope, build()),
            Err(failed) => repeated(failed),
        }
    }
}

fn finish_all<const N: usize>(scope: OpScope, built: Result<[Array; N]>) -> [Array; N] {
    let checked = built.and_then(|arrays| arrays.iter().try_for_each(Array::check).map(|()| arrays));
    checked.unwrap_or_else(|error| repeated(scope.fail(error)))
}

fn repeated<const N: usize>(array: Array) -> [Array; N] {
    std::array::from_fn(|_| array.clone())
}
