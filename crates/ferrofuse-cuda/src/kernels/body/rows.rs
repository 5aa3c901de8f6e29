//! Writes `run_body`, which takes the rows of one block through their reductions to their stores.

use ferrofuse_ir::{Expr, Store, Value};

use super::tiling::Tiling;
use super::writer::constant;
use super::{Arguments, Space, Writer};
use crate::plan::Plan;

/// A reduction, and the round in which it can run: after those whose results it uses.
struct Reduction {
    value: Value,
    operand: Value,
    /// The name of the operation that combines two values.
    op: String,
    identity: String,
    round: usize,
}

/// The source of `run_body`, which calls `meanwhile` once its first loads are on their way. Rows that are split
/// over blocks take their scratch memory from `plan`.
pub fn function(space: &Space, tiling: &Tiling, arguments: &mut Arguments, plan: &mut Plan) -> String {
    let mut writer = Writer::new(space, arguments, tiling.items, tiling.vector);
    let index = writer.index;
    let head = format!("template <class F> DEVICE void run_body(const Args& a, {index} block, int stage, F meanwhile)");
    writer.block(head, |writer| {
        let Tiling { threads, team, spread, rows, .. } = *tiling;
        let rows = if space.reduces { format!("block, {}", writer.size(rows)) } else { "0, 1".into() };
        writer.line(format!("const Team<{index}, {threads}, {team}, {spread}> team({rows});"));
        writer.coordinates(space.outer_axes(), "team.row");
        if tiling.held { write_held(writer, tiling) } else { write_looped(writer, tiling, plan) }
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
fn write_held(writer: &mut Writer, tiling: &Tiling) {
    let space = writer.space;
    enter_chunk(writer, tiling, if space.reduces { "0" } else { "block" });
    writer.values(space.values().filter(|&value| space.is_plain_load(value)));
    writer.line("meanwhile();");
    for reduction in reductions(space) {
        writer.values([reduction.operand]);
        writer.define(reduction.value, &reduction.identity);
        reduction.fold_chunk(writer, tiling);
        reduction.join_team(writer);
    }
    write_stores(writer, tiling, false);
    write_stores(writer, tiling, true);
}

/// A pass over the row for each round of reductions and one for the stores, each computing what it needs anew.
fn write_looped(writer: &mut Writer, tiling: &Tiling, plan: &mut Plan) {
    let (space, split) = (writer.space, tiling.parts > 1);
    let (rounds, reductions) = (rounds(space), reductions(space));
    let (first, step) = if split { ("blockIdx.y", "gridDim.y") } else { ("0", "1") };
    let chunks = writer.size(tiling.chunks());
    let each_chunk = format!("for ({} chunk = {first}; chunk < {chunks}; chunk += {step})", writer.index);
    writer.line("meanwhile();");
    let mut round = 0;
    loop {
        writer.values(space.values().filter(|&value| rounds[value.index()] == round && !space.varies_in_row(value)));
        let due: Vec<_> = reductions.iter().filter(|reduction| reduction.round == round).collect();
        if due.is_empty() {
            break;
        }
        due.iter().for_each(|reduction| writer.define(reduction.value, &reduction.identity));
        let pass = |writer: &mut Writer| {
            writer.block(&each_chunk, |writer| {
                enter_chunk(writer, tiling, "chunk");
                writer.values(due.iter().map(|reduction| reduction.operand));
                due.iter().for_each(|reduction| reduction.fold_chunk(writer, tiling));
            });
            due.iter().for_each(|reduction| reduction.join_team(writer));
        };
        if split {
            write_split_round(writer, tiling, plan, &due, pass)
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
    plan: &mut Plan,
    due: &[&Reduction],
    pass: impl FnOnce(&mut Writer),
) {
    let parts = writer.size(tiling.parts);
    let mut slots = Vec::new();
    for reduction in due {
        let (dtype, width) = (writer.space.body.dtype(reduction.value), reduction.width(writer));
        let scratch = plan.scratch(tiling.rows * tiling.parts * width * dtype.size());
        let scratch = writer.arguments.add(&format!("{dtype}*"), scratch.into());
        slots.push((reduction, width, format!("{scratch}[(team.row * {parts} + part) * {width} + e]")));
    }
    writer.block(format!("if (stage == {})", due[0].round), |writer| {
        pass(writer);
        writer.line("const int part = blockIdx.y;");
        for (reduction, width, slot) in &slots {
            let name = writer.name(reduction.value);
            writer.line(format!("EACH(1, {width}) if (team.live && team.member == 0) {slot} = {name};"));
        }
        writer.line("return;");
    });
    writer.block(format!("for (int part = team.member; part < {parts}; part += {})", tiling.team), |writer| {
        for (Reduction { value, op, .. }, width, slot) in &slots {
            let name = writer.name(*value);
            writer.line(format!("EACH(1, {width}) {name} = {op}::of({name}, {slot});"));
        }
    });
    due.iter().for_each(|reduction| reduction.join_team(writer));
}

fn enter_chunk(writer: &mut Writer, tiling: &Tiling, chunk: &str) {
    let length = writer.size(tiling.length);
    writer.line(format!("const auto span = team.span<{}>({chunk}, {length});", tiling.items));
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
        writer.line("team.sync();");
    }
    let live = match (once, space.reduces) {
        (false, _) => "team.live && span.live[i]",
        (true, true) => "team.live && team.member == 0",
        (true, false) => "block == 0 && team.member == 0",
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
    fn fold_chunk(&self, writer: &mut Writer, tiling: &Tiling) {
        let (op, name, operand) = (&self.op, writer.name(self.value), writer.name(self.operand));
        let along_row = tiling.vector.axis >= writer.space.outer;
        let (items, width) = (tiling.items, if along_row { tiling.vector.width } else { self.width(writer) });
        writer.line(format!("EACH({items}, {width}) if (span.live[i]) {name} = {op}::of({name}, {operand});"));
    }

    fn join_team(&self, writer: &mut Writer) {
        let (op, name, width) = (&self.op, writer.name(self.value), self.width(writer));
        writer.line(format!("EACH(1, {width}) {name} = team.reduce<{op}>({name});"));
    }
}
