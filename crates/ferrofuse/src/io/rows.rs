//! Reads rows from a table that stays in its files.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::error::{bail, ensure};
use crate::graph::{HostSource, Op};
use crate::{Array, Custom, DType, HostArray, Result, Tree};

/// The rows that the `I32` `ids` name in a table of any size, on the device of `ids`. Only those rows are read.
///
/// The table is `shards`, one after another. Each is an array as a loader or [`Array::from_host`] gave it, which has not
/// been evaluated, or a tree of such arrays with equal row counts, such as a [`Quantized`](crate::Quantized). The axes
/// of `ids` take the place of the first. An id outside the table is an error when the result is evaluated.
///
/// It works inside [`compile`](crate::compile), where a GPU waits for the host at this point of each call.
///
/// ```
/// # use ferrofuse::{Array, io};
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("table.safetensors");
/// io::save_safetensors(&path, [("table", Array::arange(6).reshape(&[3, 2]))])?;
/// let shards = [io::load_safetensors(&path)?["table"].clone()];
/// assert_eq!(io::read_rows(&shards, &Array::from([2, 0]))?.to_vec::<i32>()?, [4, 5, 0, 1]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub fn read_rows<T: Tree + Clone>(shards: &[T], ids: &Array) -> Result<T> {
    let Some(first) = shards.first() else { bail!(Value, "a table needs at least one shard") };
    let shards: Vec<Vec<&Array>> = shards.iter().map(|shard| shard.arrays()).collect();
    let mut results = Array::custom(Table::new(&shards)?, &[ids])?.into_iter();
    let mut rows = first.clone();
    rows.visit_mut(&mut |array| *array = results.next().expect("there is a result for each array"));
    Ok(rows)
}

fn source(array: &Array) -> Result<Arc<dyn HostSource>> {
    array.check()?;
    ensure!(array.ndim() > 0 && array.size() > 0, Shape, "a shard of the shape {:?} has no rows", array.shape());
    match array.0.state.lock().recipe.as_ref().map(|recipe| &recipe.op) {
        Some(Op::Host(source)) => Ok(source.0.clone()),
        _ => bail!(Value, "rows are read only from arrays as they were loaded, before any op or evaluation"),
    }
}

struct Table {
    /// The shape and the type of a row, in each array of a shard.
    row: Vec<(Vec<usize>, DType)>,
    /// The first row of each shard, and then the number of all rows.
    starts: Vec<usize>,
    /// The arrays of each shard.
    shards: Vec<Vec<Arc<dyn HostSource>>>,
}

/// Rows that follow each other in a shard, and so take one read.
struct Run {
    shard: usize,
    first: usize,
    count: usize,
}

impl Table {
    /// From the arrays of each shard, of which there is at least one.
    fn new(shards: &[Vec<&Array>]) -> Result<Table> {
        let row_of = |array: &&Array| (array.shape().get(1..).unwrap_or_default().to_vec(), array.dtype());
        let mut table = Table { row: shards[0].iter().map(row_of).collect(), starts: vec![0], shards: Vec::new() };
        for arrays in shards {
            table.shards.push(arrays.iter().map(|array| source(array)).collect::<Result<_>>()?);
            let rows = arrays.first().map_or(0, |array| array.dim(0));
            let is_alike = arrays.iter().map(row_of).collect::<Vec<_>>() == table.row;
            ensure!(is_alike, Shape, "the rows of a table's shards differ in shape or type");
            ensure!(
                arrays.iter().all(|array| array.dim(0) == rows),
                Shape,
                "the arrays of a shard differ in their rows"
            );
            table.starts.push(table.len() + rows);
        }
        Ok(table)
    }

    fn len(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }

    fn runs(&self, ids: &[i32]) -> Result<Vec<Run>> {
        let mut runs: Vec<Run> = Vec::new();
        for &id in ids {
            let Some(row) = usize::try_from(id).ok().filter(|&row| row < self.len()) else {
                bail!(Value, "a table of {} rows has no row {id}", self.len())
            };
            let shard = self.starts.partition_point(|&start| start <= row) - 1;
            let first = row - self.starts[shard];
            match runs.last_mut() {
                Some(last) if (last.shard, last.first + last.count) == (shard, first) => last.count += 1,
                _ => runs.push(Run { shard, first, count: 1 }),
            }
        }
        Ok(runs)
    }
}

impl Custom for Table {
    fn name(&self) -> &'static str {
        "read_rows"
    }

    fn results(&self, inputs: &[&Array]) -> Result<Vec<(Vec<usize>, DType)>> {
        ensure!(inputs[0].dtype() == DType::I32, DType, "the ids of rows must be i32, not {}", inputs[0].dtype());
        Ok(self.row.iter().map(|(shape, dtype)| ([inputs[0].shape(), shape].concat(), *dtype)).collect())
    }

    fn decompose(&self, inputs: &[&Array]) -> Result<Option<Vec<Array>>> {
        if inputs[0].size() > 0 {
            return Ok(None);
        }
        Ok(Some(self.results(inputs)?.into_iter().map(|(shape, dtype)| Array::zeros(shape, dtype)).collect()))
    }

    fn run(&self, inputs: &[HostArray<&[u8]>], results: &mut [HostArray<&mut [u8]>]) -> Result<()> {
        let ids = inputs[0].values::<i32>();
        let runs = self.runs(ids)?;
        for (part, result) in results.iter_mut().enumerate() {
            let row_bytes = result.bytes.len() / ids.len();
            let mut rest = &mut *result.bytes;
            let mut by_shard = BTreeMap::<usize, Vec<_>>::new();
            for &Run { shard, first, count } in &runs {
                let start = first * row_bytes;
                let (piece, after) = rest.split_at_mut(count * row_bytes);
                // A disk then fetches all rows at once, rather than one after another.
                self.shards[shard][part].prefetch(start..start + piece.len());
                by_shard.entry(shard).or_default().push((start, piece));
                rest = after;
            }
            by_shard.iter_mut().try_for_each(|(&shard, pieces)| self.shards[shard][part].read(pieces))?;
        }
        Ok(())
    }
}
