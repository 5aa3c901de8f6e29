//! Copies a page or a recurrent slot within the cache, so that two sequences can go on from one start; clears pages.

use ferrofuse::{Array, async_eval};

use super::{Cache, Layer};
use crate::Result;

impl Cache {
    /// Starts to copy one page over another, in every layer.
    pub(crate) fn copy_page(&mut self, from: usize, to: usize) -> Result<()> {
        copy(self.page_pools().collect(), from, to)
    }

    /// Starts to fill pages with zeros, in every layer.
    pub(crate) fn clear_pages(&mut self, pages: &[usize]) -> Result<()> {
        for page in pages.iter().map(|&page| Array::scalar(page as i32)) {
            for pool in self.page_pools() {
                let zeros = Array::zeros([&[1], &pool.shape()[1..]].concat(), pool.dtype());
                *pool = pool.put(0, &[&page], &zeros);
            }
            async_eval(self)?;
        }
        Ok(())
    }

    /// Starts to copy one recurrent slot over another, in every layer.
    pub(crate) fn copy_slot(&mut self, from: usize, to: usize) -> Result<()> {
        let pools = self.layers.iter_mut().filter_map(|layer| match layer {
            Layer::Recurrent { ring, state } => Some([ring, state]),
            Layer::Paged { .. } => None,
        });
        copy(pools.flatten().collect(), from, to)
    }

    fn page_pools(&mut self) -> impl Iterator<Item = &mut Array> {
        let pools = self.layers.iter_mut().filter_map(|layer| match layer {
            Layer::Paged { keys, values } => Some([keys, values]),
            Layer::Recurrent { .. } => None,
        });
        pools.flatten()
    }
}

fn copy(mut pools: Vec<&mut Array>, from: usize, to: usize) -> Result<()> {
    let (from, to) = (Array::from([from as i32]), Array::scalar(to as i32));
    // The parts are read first, so that nothing else holds a pool when it is written, and it stays where it is.
    let parts: Vec<Array> = pools.iter().map(|pool| pool.take(&from, 0)).collect();
    async_eval(&parts)?;
    for (pool, part) in pools.iter_mut().zip(parts) {
        **pool = pool.put(0, &[&to], &part);
    }
    Ok(async_eval(&pools.iter().map(|pool| (**pool).clone()).collect::<Vec<_>>())?)
}
