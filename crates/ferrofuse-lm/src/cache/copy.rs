//! Copies pages and recurrent states, so that two sequences can continue from one prefix, and zeroes pages.

use ferrofuse::{Array, async_eval};

use super::{Cache, Pool};
use crate::Result;

impl Cache {
    /// Queues a copy of one page over another, in every layer of a pool.
    pub(crate) fn copy_page(&mut self, pool: Pool, from: usize, to: usize) -> Result<()> {
        // The source is read first, so that nothing else references an array when it is written, and the write is in
        // place.
        let parts = read(self.paged_arrays(pool), from)?;
        write(self.paged_arrays(pool), to, parts);
        Ok(async_eval(self)?)
    }

    /// Queues the zeroing of pages, in every layer of a pool.
    pub(crate) fn clear_pages(&mut self, pool: Pool, pages: &[usize]) -> Result<()> {
        for &page in pages {
            let blank = |array: &mut Array| Array::zeros([&[1], &array.shape()[1..]].concat(), array.dtype());
            let blanks = self.paged_arrays(pool).map(blank).collect();
            write(self.paged_arrays(pool), page, blanks);
            async_eval(self)?;
        }
        Ok(())
    }

    /// Queues a copy of a slot of another cache over one of this, in every layer.
    pub(crate) fn copy_slot(&mut self, source: &mut Cache, from: usize, to: usize) -> Result<()> {
        write(self.slot_arrays(), to, read(source.slot_arrays(), from)?);
        Ok(async_eval(self)?)
    }
}

fn read<'a>(arrays: impl Iterator<Item = &'a mut Array>, index: usize) -> Result<Vec<Array>> {
    let index = Array::from([index as i32]);
    let parts: Vec<Array> = arrays.map(|array| array.take(&index, 0)).collect();
    async_eval(&parts)?;
    Ok(parts)
}

fn write<'a>(arrays: impl Iterator<Item = &'a mut Array>, index: usize, parts: Vec<Array>) {
    let index = Array::scalar(index as i32);
    for (array, part) in arrays.zip(parts) {
        *array = array.put(0, &[&index], &part);
    }
}
