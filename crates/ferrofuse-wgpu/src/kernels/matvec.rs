//! Products of a few rows with weight matrices, fused with their prologue and epilogues.

use std::ops::Range;

use ferrofuse_ir::{Access, Body, Expr, Layout, Packing, Product, Store, Tensor, Weight};

use super::{CHUNK_TERMS, map, packed, team_for};
use crate::plan::{Grid, Misfit, Planner, Step, is_aligned};
use crate::shader::{BodyCode, Combine, Shader, Use, fill};
use crate::target::{MATVEC_ROWS, THREADS};

/// The elements of a weight row that one thread multiplies.
const DEPTH_EACH: usize = 64;

/// The groups beyond which each takes more points instead, so that the prologue is not repeated too often.
const MOST_GROUPS: usize = 2048;

/// `out = input · matrixᵀ` as one shader, for operands whose last stride is 1.
pub(super) fn plain(
    planner: &mut Planner,
    input: Tensor,
    (matrix, packing): (Tensor, Option<Packing>),
    out: Tensor,
) -> Result<(), Misfit> {
    let Tensor { param: result, layout } = planner.local(planner.dtype(out.param), &out.layout.shape);
    let mut epilogue = Body { dims: layout.shape.clone(), ..Body::default() };
    let value = epilogue.push(planner.dtype(result), Expr::Load(Access::direct(result, layout)));
    epilogue.stores.push(Store { to: Access::direct(out.param, out.layout), value });
    let weights = vec![Weight { matrix, packing, result }];
    planner.push(step(planner, &Product { prologue: None, input, routing: None, weights, epilogues: vec![epilogue] })?);
    Ok(())
}

/// Some columns of a product with a packed matrix, in as many shaders as the bindings need.
pub(super) fn packed_columns(
    planner: &mut Planner,
    input: &Tensor,
    weight: &Weight,
    columns: Range<usize>,
) -> Result<(), Misfit> {
    let narrow = |tensor: &mut Tensor, axis: usize| {
        tensor.layout.shape[axis] = columns.len();
        tensor.layout.offset += tensor.layout.strides[axis] * columns.start as i64;
    };
    let Weight { mut matrix, mut packing, result } = weight.clone();
    let mut out =
        Tensor { param: result, layout: Layout::contiguous(&[input.layout.shape[0], matrix.layout.shape[0]]) };
    narrow(&mut out, 1);
    narrow(&mut matrix, 0);
    packing.iter_mut().flat_map(|packing| &mut packing.beside).for_each(|tensor| narrow(tensor, 0));
    match plain(planner, input.clone(), (matrix, packing), out) {
        Err(Misfit::Bindings) if columns.len() > 1 => {
            let middle = columns.start.midpoint(columns.end);
            packed_columns(planner, input, weight, columns.start..middle)?;
            packed_columns(planner, input, weight, middle..columns.end)
        }
        outcome => outcome,
    }
}

/// One shader for a product whose results all go to pointwise epilogues.
pub(super) fn step(planner: &Planner, op: &Product) -> Result<Step, Misfit> {
    let [rows, depth] = op.input.dims();
    let team = team_for(depth, DEPTH_EACH).max(MATVEC_ROWS);
    let (steps, teams) = (depth.div_ceil(8 * team), THREADS / team);
    let points = |epilogue: &Body| epilogue.size() / rows;
    let rounds = op.epilogues.iter().map(points).sum::<usize>().div_ceil(teams * MOST_GROUPS);

    let mut shader = Shader::new(planner);
    shader.constants(&[("ROWS", rows), ("DEPTH", depth), ("TEAM", team), ("STEPS", steps), ("ROUNDS", rounds)]);
    shader.constants(&[("CHUNK_STEPS", CHUNK_TERMS / 2)]);
    shader.team_function("team_sum", Combine::Sums, 1..team);
    let prologue_trips = declare_input(&mut shader, op);

    for (number, Weight { matrix, packing, .. }) in op.weights.iter().enumerate() {
        let name = format!("weight_{number}");
        match packing {
            Some(packing) => packed::declare(&mut shader, &name, matrix, packing),
            None => declare_dense(&mut shader, &name, matrix),
        }
    }

    let mut kernel = String::from("fn run(group: u32, thread: u32) {\n");
    kernel += if op.prologue.is_some() { "prologue(thread);\n" } else { "" };
    let mut groups = 0;
    for (number, epilogue) in op.epilogues.iter().enumerate() {
        shader.constants(&[(&format!("POINTS_{number}"), points(epilogue))]);
        declare_share(&mut shader, op, number);
        let end = groups + points(epilogue).div_ceil(teams * rounds);
        kernel += &format!("if group < {end}u {{ share_{number}(group - {groups}u, thread); return; }}\n");
        groups = end;
    }
    let epilogue_trips = op.epilogues.iter().map(BodyCode::inner_trips).sum::<usize>();
    let trips = prologue_trips + rounds * ((steps + 1) * (rows + 1) + epilogue_trips);
    shader.finish(&(kernel + "}\n"), Grid { groups, threads: THREADS, work: 64 * trips, trips })
}

/// The name of a matrix's view, and the expression for where its row number `row` starts.
pub(super) fn matrix_row(shader: &mut Shader, matrix: &Tensor, row: &str, used: Use) -> (String, String) {
    let Tensor { param, layout } = matrix;
    let (view, name) = shader.shared_view(*param, layout.span(), used);
    (name, format!("{} + {row} * {}", shader.offset(view, layout.offset), shader.word(layout.strides[0])))
}

/// Declares `NAME(row, at, valid)`, which gives eight elements of a row of a matrix.
fn declare_dense(shader: &mut Shader, name: &str, matrix: &Tensor) {
    let (view, start) = matrix_row(shader, matrix, "row", Use::Load8 { aligned: is_aligned(&matrix.layout) });
    let signature = format!("{name}(row: u32, at: u32, valid: u32) -> Eight");
    shader.function(&signature, &format!("load8_{view}({start} + at, valid)"));
}

/// Declares `input(row, at, valid)` and any prologue, and gives the loop iterations of a thread in that.
fn declare_input(shader: &mut Shader, op: &Product) -> usize {
    let Some(prologue) = &op.prologue else {
        declare_dense(shader, "input", &op.input);
        return 0;
    };
    let (rows, length) = map::shape(prologue);
    let team = team_for(length, 1).min((THREADS / rows.next_power_of_two()).max(8));
    let rounds = rows.div_ceil(THREADS / team);
    shader.constants(&[("PROLOGUE_ROUNDS", rounds)]);
    shader.declare(include_str!("prologue.wgsl"));
    rounds * (1 + map::declare_rows(shader, prologue, team, true))
}

/// Declares `share_NUMBER(group, thread)`, which runs a group of that epilogue.
fn declare_share(shader: &mut Shader, op: &Product, number: usize) {
    let epilogue = &op.epilogues[number];
    let (mut columns, mut weights, mut products) = (vec!["0u".to_owned(); 4], Vec::new(), vec!["0.0".to_owned(); 4]);
    for load in epilogue.loads() {
        let Some(weight) = op.weights.iter().position(|weight| weight.result == load.param) else { continue };
        let (index, mut taken) = (weights.len(), load.at.over(&epilogue.dims));
        taken.strides[0] = 0;
        columns[index] = shader.word(taken.offset) + &shader.terms(taken.axes());
        weights.push(format!("weight_{weight}(columns[{index}], at, valid)"));
        products[index] = format!("dot_eight(weights[{index}], x)");
    }
    let code = BodyCode::new(shader, epilogue, true);
    shader.declare(&fill(
        include_str!("matvec.wgsl"),
        &[
            ("n", &number.to_string()),
            ("weights", &weights.join(", ")),
            ("products", &products.join(", ")),
            ("columns", &columns.join(", ")),
            ("coordinates", &code.coordinates("point", 1..epilogue.dims.len())),
            ("epilogue", &code.point()),
        ],
    ));
}
