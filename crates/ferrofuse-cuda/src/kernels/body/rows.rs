//! Writes `run_body`, which takes the rows of one block through their reductions to their stores.

use ferrofuse_ir::{Expr, Store, Value};

use super::tiling::Tiling;
use super::writer::constant;
use super::{Arguments, Space, Writer};
use crate::plan::LaunchPlan;

/// A reduction, and the round in which it can run: after those whose results it uses.
struct Reduction {
    value: Value,
    operand: Value,
    /// The name of the operation that combines two values.
    op: String,
    identity: String,
    round: usize,
}

/// The source of `run_body`, which calls `overlapped` once its first loads are in flight. Rows that are split over
/// blocks take their scratch memory from `plan`.
pub fn function(space: &Space, tiling: &Tiling, arguments: &mut Arguments, plan: &mut LaunchPlan) -> String {
    let mut writer = Writer::new(space, arguments, tiling.items, tiling.vector);
    let index = writer.index;
    let head =
        format!("template <class F> DEVICE void run_body(const Args& a, {index} block, int stage, F overlapped)");
    writer.block(head, |writer| {
        let Tiling { threads, thread_group, spread, rows, .. } = *tiling;
        let rows = if space.reduces { format!("block, {}", writer.size(rows)) } else { "0, 1".into() };
        writer.line(format!("const ThreadGroup<{index}, {threads}, {thread_group}, {spread}> thread_group({rows});"));
        writer.coordinates(space.outer_axes(), "thread_group.row");
        if tiling.in_registers { write_in_registers(writer, tiling) } else { write_looped(writer, tiling, plan) }
    });
    writer.finish()
}

/// For each launch, the number of blocks that share a row.
pub fn stages(space: &Space, tiling: &Tiling) -> Vec<usize> {
    if tiling.parts == 1 {
        return vec![1];
    }
    let mut stages = vec![tiling.parts; rounds(space).into_iter().max().unwrap_or(0)];
    stages.push(if space.body.stores.iter().all(|store| space.writes_once_a_row(store)) { 1 } else { tiling.parts });
    stages
}

/// One chunk, whose values are computed once.
fn write_in_registers(writer: &mut Writer, tiling: &Tiling) {
    let space = writer.space;
    enter_chunk(writer, tiling, if space.reduces { "0" } else { "block" });
    writer.values(space.values().filter(|&value| space.is_plain_load(value)));
    writer.line("overlapped();");
    for reduction in reductions(space) {
        writer.values([reduction.operand]);
        writer.define(reduction.value, &reduction.identity);
        reduction.accumulate_chunk(writer, tiling);
        reduction.reduce_group(writer);
    }
    write_stores(writer, tiling, false);
    write_stores(writer, tiling, true);
}

/// A pass over the row for each round of reductions and one for the stores, each computing what it needs anew.
fn write_looped(writer: &mut Writer, tiling: &Tiling, plan: &mut LaunchPlan) {
    let (space, split) = (writer.space, tiling.parts > 1);
    let (rounds, reductions) = (rounds(space), reductions(space));
    let (first, step) = if split { ("blockIdx.y", "gridDim.y") } else { ("0", "1") };
    let chunks = writer.size(tiling.chunks());
    let each_chunk = format!("for ({} chunk = {first}; chunk < {chunks}; chunk += {step})", writer.index);
    writer.line("overlapped();");
    let mut round = 0;
    loop {
        writer.values(space.values().filter(|&value| rounds[value.index()] == round && !space.varies_in_row(value)));
        let this_round: Vec<_> = reductions.iter().filter(|reduction| reduction.round == round).collect();
        if this_round.is_empty() {
            break;
        }
        this_round.iter().for_each(|reduction| writer.define(reduction.value, &reduction.identity));
        let pass = |writer: &mut Writer| {
            writer.block(&each_chunk, |writer| {
                enter_chunk(writer, tiling, "chunk");
                writer.values(this_round.iter().map(|reduction| reduction.operand));
                this_round.iter().for_each(|reduction| reduction.accumulate_chunk(writer, tiling));
            });
            this_round.iter().for_each(|reduction| reduction.reduce_group(writer));
        };
        if split {
            write_split_round(writer, tiling, plan, &this_round, pass)
        } else {
            pass(writer)
        }
        round += 1;
    }
    if space.body.stores.iter().any(|store| !space.writes_once_a_row(store)) {
        writer.block(&each_chunk, |writer| {
            enter_chunk(writer, tiling, "chunk");
            write_stores(writer, tiling, false);
        });
    }
    writer.block(format!("if ({first} == 0)"), |writer| write_stores(writer, tiling, true));
}

/// In the round's own launch each block leaves its part of the results; later launches combine those parts in order.
fn write_split_round(
    writer: &mut Writer,
    tiling: &Tiling,
    plan: &mut LaunchPlan,
    this_round: &[&Reduction],
    pass: impl FnOnce(&mut Writer),
) {
    let parts = writer.size(tiling.parts);
    let mut partials = Vec::new();
    for reduction in this_round {
        let (dtype, width) = (writer.space.body.dtype(reduction.value), reduction.width(writer));
        let scratch = plan.scratch(tiling.rows * tiling.parts * width * dtype.size());
        let scratch = writer.arguments.add(&format!("{dtype}*"), scratch.into());
        partials.push((reduction, width, format!("{scratch}[(thread_group.row * {parts} + part) * {width} + e]")));
    }
    writer.block(format!("if (stage == {})", this_round[0].round), |writer| {
        pass(writer);
        writer.line("const int part = blockIdx.y;");
        for (reduction, width, partial) in &partials {
            let name = writer.name(reduction.value);
            writer.line(format!(
                "EACH(1, {width}) if (thread_group.live && thread_group.member == 0) {partial} = {name};"
            ));
        }
        writer.line("return;");
    });
    writer.block(
        format!("for (int part = thread_group.member; part < {parts}; part += {})", tiling.thread_group),
        |writer| {
            for (Reduction { value, op, .. }, width, partial) in &partials {
                let name = writer.name(*value);
                writer.line(format!("EACH(1, {width}) {name} = {op}::of({name}, {partial});"));
            }
        },
    );
    this_round.iter().for_each(|reduction| reduction.reduce_group(writer));
}

fn enter_chunk(writer: &mut Writer, tiling: &Tiling, chunk: &str) {
    let length = writer.size(tiling.length);
    writer.line(format!("const auto span = thread_group.span<{}>({chunk}, {length});", tiling.items));
    writer.coordinates(writer.space.row_axes(), "span.at[i]");
}

/// Writes the stores that happen once a row, or the others, after everything that any store of a point loads.
fn write_stores(writer: &mut Writer, tiling: &Tiling, once: bool) {
    let space = writer.space;
    let stores: Vec<&Store> = space.body.stores.iter().filter(|store| space.writes_once_a_row(store) == once).collect();
    let used =
        space.body.stores.iter().flat_map(|store| store.to.indirect.iter().map(|p| p.index).chain([store.value]));
    writer.values(used.filter(|&value| !(once && space.varies_in_row(value))));
    if once && space.overwrites_shared_load() {
        writer.line("thread_group.sync();");
    }
    let live = match (once, space.reduces) {
        (false, _) => "thread_group.live && span.live[i]",
        (true, true) => "thread_group.live && thread_group.member == 0",
        (true, false) => "block == 0 && thread_group.member == 0",
    };
    for store in stores {
        let is_redundant = tiling.repeated && !writer.arguments.params[store.to.param].local;
        writer.store(store, &if is_redundant { format!("{live} && blockIdx.x == 0") } else { live.into() });
    }
}

/// For each value, the number of rounds of reductions that must have run before it is known.
fn rounds(space: &Space) -> Vec<usize> {
    let mut rounds: Vec<usize> = Vec::new();
    for instr in &space.body.instrs {
        let inherited = instr.expr.operands().iter().map(|operand| rounds[operand.index()]).max().unwrap_or(0);
        rounds.push(inherited + usize::from(matches!(instr.expr, Expr::Reduce(..))));
    }
    rounds
}

fn reductions(space: &Space) -> Vec<Reduction> {
    let rounds = rounds(space);
    let reduction = |value: Value| {
        let Expr::Reduce(op, operand) = *space.expr(value) else { return None };
        let identity = constant(op.identity(space.body.dtype(value)));
        Some(Reduction { value, operand, op: format!("{:?}", op.binary()), identity, round: rounds[operand.index()] })
    };
    space.values().filter_map(reduction).collect()
}

impl Reduction {
    /// The results that a thread holds: several where its vector runs across rows.
    fn width(&self, writer: &Writer) -> usize {
        writer.shape(writer.space.varying[self.value.index()])[1]
    }

    /// Combines the thread's live items into its running result.
    fn accumulate_chunk(&self, writer: &mut Writer, tiling: &Tiling) {
        let (op, name, operand) = (&self.op, writer.name(self.value), writer.name(self.operand));
        let along_row = tiling.vector.axis >= writer.space.outer;
        let (items, width) = (tiling.items, if along_row { tiling.vector.width } else { self.width(writer) });
        writer.line(format!("EACH({items}, {width}) if (span.live[i]) {name} = {op}::of({name}, {operand});"));
    }

    fn reduce_group(&self, writer: &mut Writer) {
        let (op, name, width) = (&self.op, writer.name(self.value), self.width(writer));
        writer.line(format!("EACH(1, {width}) {name} = thread_group.reduce<{op}>({name});"));
    }
}
