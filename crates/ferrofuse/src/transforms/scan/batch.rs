//! A loop for each example of a batch, as one loop whose steps take the whole batch.

use super::Loop;
use super::builder::LoopBuilder;
use crate::transforms::batch::{BatchValue, move_axis};
use crate::transforms::vmap::Batch;
use crate::{Array, Result};

impl Loop {
    /// The results with the batch first. Carries and outputs that all examples share are computed once.
    pub(super) fn mapped(&self, inputs: &[Array], is_mapped: &[bool]) -> Result<Vec<Array>> {
        let size = inputs.iter().zip(is_mapped).find_map(|(input, &mapped)| mapped.then(|| input.dim(0))).unwrap_or(1);
        let differs = self.dependents(is_mapped, &|_| true);
        let mut builder = LoopBuilder::begin(self.steps, self.device.clone());
        let parameter = |(at, input): (usize, &Array)| {
            let array = if at < self.carries && differs[at] {
                builder.carry(&BatchValue { array: input.clone(), mapped: is_mapped[at] }.with_batch_axis(size)?)?
            } else if at < self.carries {
                builder.carry(input)?
            } else if self.slices().contains(&at) {
                builder.slice(&move_axis(input, 0, usize::from(is_mapped[at]))?)?
            } else {
                input.clone()
            };
            Ok(BatchValue { array, mapped: differs[at] })
        };
        let batch = Batch::new(inputs.iter().enumerate().map(parameter).collect::<Result<_>>()?)?;

        let values = self.body.apply(batch.example_arguments())?;
        let of_one: Vec<Array> = self.results.iter().map(|&value| values[value].clone()).collect();
        let mapped: Vec<bool> = (0..self.carries).chain(self.outputs().iter().copied()).map(|at| differs[at]).collect();
        let both = batch.finish(&of_one)?.into_iter().zip(of_one).zip(&mapped);
        let results: Vec<Array> =
            both.map(|((of_all, of_one), &mapped)| if mapped { of_all } else { of_one }).collect();
        let (carries, stacks) = builder.finish(&results[..self.carries], &results[self.carries..])?;

        let batch_first = |(at, array): (usize, Array)| {
            let batch_axis = usize::from(mapped[at] && at >= self.carries);
            BatchValue { array: move_axis(&array, batch_axis, 0)?, mapped: mapped[at] }.with_batch_axis(size)
        };
        carries.into_iter().chain(stacks).enumerate().map(batch_first).collect()
    }
}
