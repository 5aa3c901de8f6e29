//! Generates `Epilogue<N>`, which tells a block which points of an epilogue it takes, their columns, and how to run
//! them.

use ferrofuse_ir::{Access, Body, Expr, Product, Value};

use super::sources;
use crate::kernels::body::{Arguments, Space, Writer};
use crate::kernels::packed::Decoders;

/// A pointwise epilogue whose first group of axes is the row, and whose second numbers its points.
pub struct Epilogue<'a> {
    op: &'a Product,
    decoders: Option<&'a Decoders>,
    space: Space,
    /// The rows of the product for each of its own. Above 1, load `n` is from the n-th of them.
    summed_experts: usize,
}

/// How the points of all epilogues are divided among blocks.
#[derive(Clone, Copy)]
pub struct Partition {
    /// The columns that a block has room for.
    pub channels: usize,
    /// The channels that are multiplied together, and so must have one format and one row of the input.
    pub together: usize,
    /// The most neighbouring points whose epilogue a thread runs together.
    pub width: usize,
    /// Whether channels that are multiplied together must be those of one load at neighbouring points.
    pub in_runs: bool,
}

impl<'a> Epilogue<'a> {
    pub fn new(op: &'a Product, decoders: Option<&'a Decoders>, body: &Body, summed_experts: usize) -> Self {
        let guide = body.loads().find(|load| op.weight_of(load).is_some());
        Epilogue { op, decoders, space: Space::arranged(body, 1, guide), summed_experts }
    }

    /// The points in one row.
    pub fn points(&self) -> usize {
        self.space.count(self.space.row_axes())
    }

    /// The columns that one point loads.
    pub fn columns(&self) -> usize {
        self.products().count()
    }

    /// The fewest channels that a block needs.
    pub fn min_channels(&self, partition: Partition) -> usize {
        self.columns() * self.unit(partition)
    }

    pub fn blocks(&self, partition: Partition) -> usize {
        self.points().div_ceil(self.block_points(partition))
    }

    /// Whether each aligned run of so many points, or of fewer at the end, loads runs of neighbouring columns.
    pub fn has_runs_of(&self, length: usize) -> bool {
        let Some(last) = self.space.row_axes().last() else { return true };
        let is_whole = self.space.row_axes().len() == 1 || self.space.body.dims[last].is_multiple_of(length);
        is_whole && self.products().all(|(_, load, _)| load.at.strides[last] == 1)
    }

    /// The length, a power of two, of the longest such runs that are all whole and aligned to it.
    pub fn aligned_run(&self) -> usize {
        let Some(last) = self.space.row_axes().last().filter(|_| self.has_runs_of(1)) else { return 1 };
        let starts = self.products().flat_map(|(_, load, _)| {
            let outer = self.space.row_axes().filter(move |&axis| axis != last);
            outer.map(|axis| load.at.strides[axis]).chain([load.at.offset])
        });
        1 << starts.fold(self.space.body.dims[last] as i64, |all, start| all | start).trailing_zeros()
    }

    /// The points of a block.
    fn block_points(&self, partition: Partition) -> usize {
        (partition.channels / self.min_channels(partition)).max(1) * self.unit(partition)
    }

    /// What the channels of each load are a multiple of.
    fn unit(&self, partition: Partition) -> usize {
        self.width(partition).max(if partition.in_runs || self.summed_experts > 1 || !self.is_uniform() {
            partition.together
        } else {
            1
        })
    }

    fn width(&self, partition: Partition) -> usize {
        let innermost = self.space.row_axes().last().map_or(1, |axis| self.space.body.dims[axis]);
        1 << (innermost | partition.width).trailing_zeros()
    }

    /// Whether all of its weights have one format.
    fn is_uniform(&self) -> bool {
        let mut formats = self.products().map(|(.., weight)| self.decoders.map(|decoders| decoders.numbers[weight]));
        let first = formats.next();
        formats.all(|format| Some(format) == first)
    }

    /// The struct for the epilogue with this number.
    pub fn source(&self, number: usize, partition: Partition, arguments: &mut Arguments) -> String {
        let (columns, unit, width, is_uniform) =
            (self.columns(), self.unit(partition), self.width(partition), self.is_uniform());
        let mut text = format!(
            "template <> struct Epilogue<{number}> {{
const Args& a;
static constexpr int COLUMNS = {columns}, UNIT = {unit}, WIDTH = {width};
static constexpr bool IS_UNIFORM = {is_uniform};
"
        );
        for (name, count) in [
            ("points", self.points()),
            ("block_points", self.block_points(partition)),
            ("blocks", self.blocks(partition)),
        ] {
            text += &format!("DEVICE int {name}() const {{ return {}; }}\n", arguments.int("i32", count));
        }
        let mut writer = Writer::pointwise(&self.space, arguments, 1);
        writer
            .block("DEVICE Source weights(int point, int load, int expert) const", |writer| self.write_weights(writer));
        text += &writer.finish();
        let mut writer = Writer::pointwise(&self.space, arguments, width);
        let run = "template <class P> DEVICE void run(int row, int vector, bool live, const P& products) const";
        writer.block(run, |writer| self.write_run(writer));
        text + &writer.finish() + "};\n"
    }

    /// Each load from a result, with the number of the weight that the result comes from.
    fn products(&self) -> impl Iterator<Item = (Value, &Access, usize)> {
        self.space.values().filter_map(|value| match self.space.expr(value) {
            Expr::Load(load) => {
                Some((value, load, self.op.weights.iter().position(|weight| weight.result == load.param)?))
            }
            _ => None,
        })
    }

    fn write_weights(&self, writer: &mut Writer) {
        writer.coordinates(self.space.row_axes(), "point");
        // The loads of a sum over experts differ only in their row.
        let distinct = if self.summed_experts > 1 { 1 } else { self.columns() };
        for (number, (_, load, weight)) in self.products().take(distinct).enumerate() {
            let mut column = load.at.clone();
            column.strides[self.space.outer_axes()].fill(0);
            let varying = writer.sum(&column, writer.index);
            let line = sources::line(self.op, self.decoders, weight, (column.offset, &varying), writer.arguments);
            let condition = if number + 1 < distinct { format!("if (load == {number}) ") } else { String::new() };
            writer.line(format!("{condition}return {line};"));
        }
    }

    /// Writes the epilogue. What does not depend on the products comes before the wait for them.
    fn write_run(&self, writer: &mut Writer) {
        let space = &self.space;
        writer.coordinates(space.outer_axes(), "row");
        writer.coordinates(space.row_axes(), "vector");
        let mut needs_products = vec![false; space.body.instrs.len()];
        self.products().for_each(|(value, ..)| needs_products[value.index()] = true);
        for value in space.values() {
            needs_products[value.index()] |=
                space.expr(value).operands().iter().any(|operand| needs_products[operand.index()]);
        }
        writer.values(space.values().filter(|value| !needs_products[value.index()]));
        writer.line("products.wait();");
        for (number, (value, ..)) in self.products().enumerate() {
            writer.line(format!("T product{number}[WIDTH]; products.read({number}, product{number});"));
            writer.define(value, &format!("product{number}[e]"));
        }
        writer.values(space.values());
        space.body.stores.iter().for_each(|store| writer.store(store, "live"));
    }
}
