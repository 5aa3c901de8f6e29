//! Where the tasks of a large product put their results: in memory, or through an epilogue while they are in the cache.

use std::ops::Range;

use ferrofuse_ir::{Body, Layout, Param, ParamId, Product, Weight};

use crate::body::RowBytecode;
use crate::memory::{Address, Scratch};
use crate::simd::InstructionSet;

pub(crate) struct Output {
    result: ParamId,
    /// The columns of the result, and the bytes of an element.
    width: usize,
    size: usize,
    /// An element-wise epilogue. The result is then the only local parameter, and has no memory.
    epilogue: Option<Body>,
    set: InstructionSet,
}

/// The memory for one task's results.
pub(crate) struct OutputTile {
    /// The address of each row's results.
    pub rows: Vec<Address>,
    numbers: Range<usize>,
    columns: Range<usize>,
    /// What `rows` point into if there is an epilogue.
    scratch: Option<Scratch>,
}

impl Output {
    /// For a result that is in memory.
    pub fn stored(weight: &Weight, params: &[Param], set: InstructionSet) -> Output {
        let size = params[weight.result].dtype.size();
        Output { result: weight.result, width: weight.width(), size, epilogue: None, set }
    }

    /// For a product with one weight, whose epilogue is element-wise if it has one.
    pub fn of(op: &Product, params: &[Param], set: InstructionSet) -> Output {
        let stored = Output::stored(&op.weights[0], params, set);
        Output { width: op.width(), epilogue: op.epilogues.first().cloned(), ..stored }
    }

    /// Memory for these columns of the rows with these numbers. With an epilogue the rows must be consecutive.
    pub fn start_tile(&self, params: &[Address], numbers: &[usize], columns: Range<usize>) -> OutputTile {
        let scratch = self.epilogue.is_some().then(|| Scratch::new(numbers.len() * columns.len() * self.size));
        let mut rows = Vec::with_capacity(numbers.len());
        for (index, number) in numbers.iter().enumerate() {
            rows.push(match &scratch {
                Some(scratch) => scratch.start().element((index * columns.len()) as i64, self.size),
                None => params[self.result].element((number * self.width + columns.start) as i64, self.size),
            });
        }
        let first = numbers.first().copied().unwrap_or(0);
        OutputTile { rows, numbers: first..first + numbers.len(), columns, scratch }
    }

    /// Runs the epilogue, if there is one, on a tile whose results have been written.
    pub unsafe fn finish_tile(&self, params: &[Address], tile: OutputTile) {
        let (Some(epilogue), Some(scratch)) = (&self.epilogue, &tile.scratch) else { return };
        let params = [params, &[scratch.start()]].concat();
        let bytecode = RowBytecode::new(&self.over_tile(epilogue, tile.numbers.start, tile.columns), self.set);
        // SAFETY: the caller vouches for the bound parameters, and the tile holds these rows of the result.
        unsafe { bytecode.run(&params, tile.numbers) };
    }

    /// The epilogue over some columns, with the result in a row-major tile of those that starts at a row.
    fn over_tile(&self, epilogue: &Body, first_row: usize, columns: Range<usize>) -> Body {
        let (mut body, last) = (epilogue.clone(), epilogue.dims.len() - 1);
        body.dims[last] = columns.len();
        body.affines_mut().for_each(|at| at.offset += at.strides[last] * columns.start as i64);
        let tile = Layout { offset: -((first_row * columns.len()) as i64), ..Layout::contiguous(&body.dims) };
        body.accesses_mut().filter(|load| load.param == self.result).for_each(|load| load.at = tile.clone().into());
        body
    }
}
