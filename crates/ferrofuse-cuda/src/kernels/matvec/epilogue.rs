//! Generates `Epilogue<N>`, which tells a block its share of an epilogue's points, their columns, and how to run them.

use ferrofuse_ir::{Access, Body, Expr, Matvec, Value, Weight};

use super::decoders::Decoders;
use crate::kernels::body::{Arguments, Space, Writer};

/// An epilogue whose first group of axes is the row, and whose second numbers its points.
pub struct Epilogue<'a> {
    op: &'a Matvec,
    space: Space,
}

impl<'a> Epilogue<'a> {
    pub fn new(op: &'a Matvec, body: &Body) -> Self {
        let guide = body.loads().find(|load| weight_of(op, load).is_some());
        Epilogue { op, space: Space::arranged(body, 1, guide) }
    }

    /// The points in one row.
    pub fn points(&self) -> usize {
        self.space.count(self.space.row_axes())
    }

    /// The columns that one point loads.
    pub fn columns(&self) -> usize {
        self.products().count()
    }

    /// The points of a block that has room for `slots` columns.
    pub fn share(&self, slots: usize) -> usize {
        (slots / self.columns()).max(1)
    }

    pub fn blocks(&self, slots: usize) -> usize {
        self.points().div_ceil(self.share(slots))
    }

    /// The struct for the epilogue with this number.
    pub fn source(&self, number: usize, slots: usize, decoders: &Decoders, arguments: &mut Arguments) -> String {
        let mut writer = Writer::pointwise(&self.space, arguments);
        writer.block(format!("template <> struct Epilogue<{number}>"), |writer| {
            writer.line("const Args& a;");
            writer.line(format!("static constexpr int COLUMNS = {};", self.columns()));
            for (name, count) in
                [("points", self.points()), ("share", self.share(slots)), ("blocks", self.blocks(slots))]
            {
                let count = writer.arguments.int("i32", count);
                writer.line(format!("DEVICE int {name}() const {{ return {count}; }}"));
            }
            writer.block("DEVICE Source weights(int point, int load) const", |writer| {
                self.write_weights(writer, decoders)
            });
            let run = "template <class P> DEVICE void run(int row, int point, bool live, const P& products) const";
            writer.block(run, |writer| self.write_run(writer));
        });
        writer.finish() + ";\n"
    }

    /// Each load from a result, with the weight that the result comes from.
    fn products(&self) -> impl Iterator<Item = (Value, &Access, &Weight)> {
        self.space.values().filter_map(|value| match self.space.expr(value) {
            Expr::Load(load) => Some((value, load, weight_of(self.op, load)?)),
            _ => None,
        })
    }

    fn write_weights(&self, writer: &mut Writer, decoders: &Decoders) {
        writer.coordinates(self.space.row_axes(), "point");
        for (number, (_, load, weight)) in self.products().enumerate() {
            let mut column = load.at.clone();
            column.strides[self.space.outer_axes()].fill(0);
            let varying = writer.sum(&column, writer.index);
            let row = decoders.row(weight, column.offset, &varying, writer.arguments);
            let condition = if number + 1 < self.columns() { format!("if (load == {number}) ") } else { String::new() };
            writer.line(format!("{condition}return {row};"));
        }
    }

    /// Writes all that needs no product before the wait for them.
    fn write_run(&self, writer: &mut Writer) {
        let space = &self.space;
        writer.coordinates(space.outer_axes(), "row");
        writer.coordinates(space.row_axes(), "point");
        let mut late = vec![false; space.body.instrs.len()];
        self.products().for_each(|(value, ..)| late[value.index()] = true);
        for value in space.values() {
            late[value.index()] |= space.expr(value).operands().iter().any(|operand| late[operand.index()]);
        }
        writer.values(space.values().filter(|value| !late[value.index()]));
        writer.line("products.wait();");
        for (number, (value, ..)) in self.products().enumerate() {
            writer.define(value, &format!("products[{number}]"));
        }
        writer.values(space.values());
        space.body.stores.iter().for_each(|store| writer.store(store, "live"));
    }
}

fn weight_of<'a>(op: &'a Matvec, load: &Access) -> Option<&'a Weight> {
    op.weights.iter().find(|weight| weight.result == load.param)
}
