//! Where the tasks of a large product put their results: in memory, or through an epilogue while they are in the cache.

use std::ops::Range;

use ferrofuse_ir::{Body, Layout, Param, ParamId, Product, Weight};
use smallvec::SmallVec;

use crate::InstructionSet;
use crate::body::RowBytecode;
use crate::memory::{Address, Scratch};

pub(crate) struct Output {
    result: ParamId,
    /// The columns of the result, and the bytes of an element.
    width: usize,
    size: usize,
    /// An element-wise epilogue. The result is then the only local parameter, and has no memory.
    epilogue: Option<Body>,
    set: InstructionSet,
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

    /// Has `compute` write these columns of some rows, given the address of each row's part. With an epilogue the rows
    /// must be consecutive.
    pub unsafe fn write(
        &self,
        params: &[Address],
        rows: impl Iterator<Item = usize>,
        columns: Range<usize>,
        compute: impl FnOnce(Vec<Address>),
    ) {
        let Some(epilogue) = &self.epilogue else {
            let start = |row| params[self.result].element((row * self.width + columns.start) as i64, self.size);
            return compute(rows.map(start).collect());
        };
        let mut rows = rows.peekable();
        let (first, count) = (rows.peek().copied().unwrap_or(0), rows.count());
        let tile = Scratch::new(count * columns.len() * self.size);
        compute((0..count).map(|row| tile.start().element((row * columns.len()) as i64, self.size)).collect());

        let params: SmallVec<[Address; 16]> = params.iter().copied().chain([tile.start()]).collect();
        let bytecode = RowBytecode::new(&self.over_tile(epilogue, first, columns), self.set);
        // SAFETY: the caller vouches for the bound parameters, and the tile holds these rows of the result.
        unsafe { bytecode.run(&params, first..first + count) };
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
