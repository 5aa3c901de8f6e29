//! Products of a few rows with weight matrices, fused with their prologue and epilogues.

use std::collections::BTreeSet;

use ferrofuse_ir::{Access, Block, Body, Expr, Layout, Packing, Product, Store, Tensor, Weight};

use super::packed::{self, RUN};
use super::{BUSY_THREADS, CHUNK_TERMS, map, team_for};
use crate::plan::{Grid, OverLimit, Planner, Step, is_aligned};
use crate::shader::{BodyCode, Combine, Shader, Use, ViewId, coordinates, fill};
use crate::target::{MATVEC_ROWS, THREADS};

/// The elements of a dense line that one thread multiplies.
const DEPTH_PER_THREAD: usize = 64;

/// The columns of a group where the weights are stored as `[in, out]`. Neighbouring threads take neighbouring ones.
const COLUMNS_TOGETHER: usize = 16;

/// The groups beyond which each takes more points instead, so that the prologue is not repeated too often.
const MAX_GROUPS: usize = 2048;

/// The most rows for each expert, on average, at which reading its weights again for each row beats filling a tile.
const ROWS_FOR_EXPERT: usize = 4;

/// Whether a product of this many rows, and with a routing among this many experts, is bound by reading its weights.
pub(super) fn suits(rows: usize, experts: Option<usize>) -> bool {
    rows <= MATVEC_ROWS.max(experts.unwrap_or(0) * ROWS_FOR_EXPERT)
}

/// `out = input · matrixᵀ` as one shader, for operands whose last stride is 1. `out` has two axes.
pub(super) fn plain(
    planner: &mut Planner,
    (input, routing): (Tensor, Option<Tensor>),
    (matrix, packing): (Tensor, Option<Packing>),
    out: Tensor,
) -> Result<(), OverLimit> {
    let Tensor { param: result, layout } = planner.local(planner.dtype(out.param), &out.layout.shape);
    let mut epilogue = Body { dims: layout.shape.clone(), ..Body::default() };
    let value = epilogue.push(planner.dtype(result), Expr::Load(Access::direct(result, layout)));
    epilogue.stores.push(Store { to: Access::direct(out.param, out.layout), value });
    let weights = vec![Weight { matrix, packing, result }];
    planner.push(step(
        planner,
        &Product { prologue: None, input, routing, weights, epilogues: vec![epilogue], convolution: None },
    )?);
    Ok(())
}

/// How a product is divided among teams of threads.
struct Partition<'o> {
    op: &'o Product,
    /// Whether each row has teams of its own. Otherwise a team multiplies all rows by the weights that it reads.
    by_row: bool,
    /// The rows of the product for each row of an epilogue: the experts of a token if it sums over them, and else 1.
    summed_experts: usize,
}

impl Partition<'_> {
    /// The rows of one team.
    fn rows(&self) -> usize {
        if self.by_row { 1 } else { self.op.rows() }
    }

    /// The points in one row of an epilogue.
    fn points(&self, epilogue: &Body) -> usize {
        epilogue.size() / epilogue.dims[0]
    }

    /// The loads of an epilogue from the results, each with the number of its weight. Those of a sum over experts
    /// differ only in their row, and count as one.
    fn columns<'b>(&self, epilogue: &'b Body) -> Vec<(&'b Access, usize)> {
        let weight = |load: &Access| self.op.weights.iter().position(|weight| weight.result == load.param);
        epilogue.loads().filter_map(|load| Some((load, weight(load)?))).step_by(self.summed_experts).collect()
    }

    /// The points of one team. Packed weights take fewer bytes than the inputs that they multiply, so several lines
    /// share those: as many as the registers hold, where further rows keep the decoded codes alive.
    fn each(&self, epilogue: &Body) -> usize {
        let lines = match (self.op.is_packed(), self.rows()) {
            (false, _) => 1,
            (true, 1) => Product::MAX_COLUMNS,
            (true, _) => 2,
        };
        (lines / self.columns(epilogue).len()).max(1)
    }

    fn teams(&self, epilogue: &Body) -> usize {
        self.op.rows() / self.rows() * self.points(epilogue).div_ceil(self.each(epilogue))
    }

    /// The threads of a team. One for packed weights outgrows a subgroup only to fill the GPU.
    fn team(&self) -> usize {
        let depth = self.op.depth();
        if !self.op.is_linear_layer() {
            return THREADS / COLUMNS_TOGETHER;
        }
        if !self.op.is_packed() {
            return team_for(depth, DEPTH_PER_THREAD).max(MATVEC_ROWS);
        }
        let teams: usize = self.op.epilogues.iter().map(|epilogue| self.teams(epilogue)).sum();
        let to_fill = 1 << (4 * BUSY_THREADS / teams).max(1).ilog2();
        let epilogue_threads = (2 * self.rows()).next_power_of_two().max(8);
        team_for(depth, 4 * RUN).min(32).max(to_fill).min(team_for(depth, RUN)).max(epilogue_threads)
    }
}

/// One shader for a product whose results all go to pointwise epilogues, or to a [`Product::unrolled_sum`].
pub(super) fn step(planner: &Planner, op: &Product) -> Result<Step, OverLimit> {
    let summed_experts = op.rows() / op.epilogues[0].dims[0];
    let partition = Partition { op, by_row: op.routing.is_some() || op.rows() > MATVEC_ROWS, summed_experts };
    let team = partition.team().min(THREADS / summed_experts.next_power_of_two());
    let (rows, depth, unit) = (partition.rows(), op.depth(), if op.is_packed() { RUN } else { 8 });
    let (steps, teams_in_group) = (depth.div_ceil(unit * team), THREADS / team / summed_experts * summed_experts);
    let teams: usize = op.epilogues.iter().map(|epilogue| partition.teams(epilogue)).sum();
    if teams * team > u32::MAX as usize / 2 {
        return Err(OverLimit::Bindings);
    }
    let takes_one_round = (partition.by_row || op.is_packed()) && op.prologue.is_none();
    let rounds = if takes_one_round { 1 } else { teams.div_ceil(teams_in_group * MAX_GROUPS) };

    let mut shader = Shader::new(planner);
    shader.constants(&[("ROWS", rows), ("DEPTH", depth), ("UNIT", unit)]);
    shader.constants(&[
        ("TEAM", team),
        ("TEAMS", teams_in_group),
        ("SUMMED_EXPERTS", summed_experts),
        ("STEPS", steps),
        ("ROUNDS", rounds),
    ]);
    shader.constants(&[("CHUNK_STEPS", CHUNK_TERMS / 2)]);
    shader.sizes(&[("row_sets", op.rows() / rows / summed_experts)]);
    shader.flag("BY_ROW", partition.by_row);
    shader.flag("IS_PACKED", op.is_packed());
    let spread = if op.is_linear_layer() { 1 } else { teams_in_group };
    shader.constants(&[("SPREAD", spread)]);
    shader.team_function("team_sum", Combine::Sums, spread..spread * team);
    shader.declare(include_str!("matvec_units.wgsl"));
    if summed_experts > 1 {
        shader.declare(include_str!("matvec_experts.wgsl"));
    } else {
        shader.declare("alias Loaded = vec4<f32>;\n");
        shader.function("loaded(thread: u32, own: vec4<f32>) -> Loaded", "own");
    }
    let prologue_trips = declare_input(&mut shader, op);
    declare_routing(&mut shader, op);
    for (number, Weight { matrix, packing, .. }) in op.weights.iter().enumerate() {
        let name = format!("weight_{number}");
        match packing {
            Some(packing) => packed::declare_runs(&mut shader, &name, matrix, packing),
            None if spread > 1 => declare_columns(&mut shader, &name, matrix),
            None => declare_dense(&mut shader, &name, matrix, op.is_packed()),
        }
    }

    let mut kernel = String::from("fn run(group: u32, thread: u32) {\n");
    kernel += if op.prologue.is_some() { "prologue(group, thread);\n" } else { "" };
    let mut groups = 0;
    for (number, epilogue) in op.epilogues.iter().enumerate() {
        declare_epilogue(&mut shader, &partition, number);
        let end = groups + partition.teams(epilogue).div_ceil(teams_in_group * rounds);
        let [first, past] = [groups, end].map(|group| shader.word(group as i64));
        kernel += &format!("if group < {past} {{ epilogue_group_{number}(group - {first}, thread); return; }}\n");
        groups = end;
    }
    let epilogue_trips = op.epilogues.iter().map(BodyCode::inner_trips).sum::<usize>();
    let trips = prologue_trips + rounds * ((steps + 1) * (rows + 1) + summed_experts + epilogue_trips);
    shader.finish(
        &(kernel + "}\n"),
        Grid {
            groups,
            threads: THREADS,
            work: 64 * trips + rounds * steps * rows * unit * Product::MAX_COLUMNS,
            trips,
        },
    )
}

/// The expression for where the line `line` of a matrix starts; of the matrix `expert`, if there are several.
pub(super) fn line_start(shader: &mut Shader, view: ViewId, layout: &Layout) -> String {
    let mut start = shader.offset(view, layout.offset);
    for (&stride, index) in layout.strides.iter().rev().skip(1).zip(["line", "expert"]) {
        start += &format!(" + {index} * {}", shader.word(stride));
    }
    start
}

/// Declares `NAME(expert, line, unit)`, which gives a unit of a dense matrix.
fn declare_dense(shader: &mut Shader, name: &str, Tensor { param, layout }: &Tensor, as_run: bool) {
    let (id, view) = shader.shared_view(*param, layout.span(), Use::Load8 { aligned: is_aligned(layout) });
    let (start, signature) = (line_start(shader, id, layout), format!("{name}(expert: u32, line: u32, unit: u32)"));
    if as_run {
        let eights = [0, 8, 16, 24].map(|offset| format!("load8_{view}({start} + unit * UNIT + {offset}u, 8u)"));
        shader.function(&(signature + " -> Run"), &format!("Run(array({}), vec2(1.0), vec2(0.0))", eights.join(", ")));
    } else {
        shader.function(&(signature + " -> Eight"), &format!("load8_{view}({start} + unit * UNIT, valid_in(unit))"));
    }
}

/// The same for a matrix whose lines are its columns in memory.
fn declare_columns(shader: &mut Shader, name: &str, Tensor { param, layout }: &Tensor) {
    let (id, view) = shader.shared_view(*param, layout.span(), Use::Load);
    let (start, stride) = (line_start(shader, id, layout), shader.word(layout.strides[1]));
    let number = |at: usize| {
        let position = format!("{start} + min(unit * 8u + {at}u, DEPTH - 1u) * {stride}");
        format!("select(0.0, load_{view}({position}), {at}u < valid_in(unit))")
    };
    let numbers: Vec<_> = (0..8).map(number).collect();
    shader.function(
        &format!("{name}(expert: u32, line: u32, unit: u32) -> Eight"),
        &format!("Eight({})", numbers.join(", ")),
    );
}

/// Declares `NAME(index)`, the position of the element of a layout that has this number in row-major order.
fn declare_position(shader: &mut Shader, name: &str, view: ViewId, layout: &Layout) {
    let layout = layout.merged();
    let sizes: Vec<String> = layout.shape.iter().map(|&size| shader.word(size as i64)).collect();
    let coordinates = coordinates("index", sizes.iter().map(String::as_str).enumerate());
    let position = shader.offset(view, layout.offset) + &shader.terms(layout.axes());
    shader.declare(&format!("fn {name}(index: u32) -> u32 {{\n{coordinates}return {position};\n}}\n"));
}

/// Declares `expert_of(row)`, the expert that a row is routed to.
fn declare_routing(shader: &mut Shader, op: &Product) {
    let Some(Tensor { param, layout }) = &op.routing else {
        return shader.function("expert_of(row: u32) -> u32", "0u");
    };
    let (id, view) = shader.shared_view(*param, layout.span(), Use::Load);
    let mut of_rows = layout.clone();
    of_rows.push(op.rows() / layout.size(), 0);
    declare_position(shader, "routing_at", id, &of_rows);
    shader
        .function("expert_of(row: u32) -> u32", &format!("clamp_index_i32(load_{view}(routing_at(row)), 0x7fffffffu)"));
}

/// Declares `input_start(row)`, `input(at, valid)` and any prologue, and gives the loop iterations of a thread in that.
fn declare_input(shader: &mut Shader, op: &Product) -> usize {
    let Some(prologue) = &op.prologue else {
        let Tensor { param, layout } = &op.input;
        let (id, view) = shader.shared_view(*param, layout.span(), Use::Load8 { aligned: is_aligned(layout) });
        declare_position(shader, "input_start", id, &op.row_starts());
        shader.function("input(at: u32, valid: u32) -> Eight", &format!("load8_{view}(at, valid)"));
        return 0;
    };
    let (rows, length) = map::shape(prologue);
    let team = team_for(length, 1).min((THREADS / rows.next_power_of_two()).max(8));
    let (rounds, pad_every) = (rows.div_ceil(THREADS / team), (2 * run_gap(&op.weights[0])).min(64));
    shader.constants(&[("PROLOGUE_ROUNDS", rounds), ("COMPUTED", op.input.layout.size()), ("PAD_EVERY", pad_every)]);
    shader.declare(include_str!("prologue.wgsl"));
    rounds * (1 + map::declare_rows(shader, prologue, team, true))
}

/// The distance between the halves of a weight's runs.
fn run_gap(weight: &Weight) -> usize {
    weight.packing.as_ref().map_or(RUN / 2, |packing| packed::run_gap(packing.format))
}

/// Declares `epilogue_group_NUMBER(group, thread)`, which runs a group of that epilogue.
fn declare_epilogue(shader: &mut Shader, partition: &Partition, number: usize) {
    let (op, epilogue) = (partition.op, &partition.op.epilogues[number]);
    let (loads, each) = (partition.columns(epilogue), partition.each(epilogue));
    for (name, value) in [("POINTS", partition.points(epilogue)), ("EACH", each), ("COLUMNS", loads.len())] {
        shader.constants(&[(&format!("{name}_{number}"), value)]);
    }
    let mut columns = vec!["0u".to_owned(); Product::MAX_COLUMNS];
    for (column, (load, _)) in columns.iter_mut().zip(&loads) {
        let mut taken = load.at.over(&epilogue.dims);
        taken.strides[0] = 0;
        *column = shader.word(taken.offset) + &shader.terms(taken.axes());
    }

    let (mut lines, mut weights, mut inputs) = (String::new(), String::new(), BTreeSet::new());
    let mut products = vec!["0.0".to_owned(); Product::MAX_COLUMNS];
    for (index, product) in products.iter_mut().enumerate().take(each * loads.len()) {
        let (point, load) = (index / loads.len(), index % loads.len());
        let (which, weight) = (loads[load].1, &op.weights[loads[load].1]);
        let expert = match op.routing {
            Some(_) => format!("min(expert, {})", shader.word(weight.matrix.layout.shape[0] as i64 - 1)),
            None => "expert".into(),
        };
        lines += &format!("let line{index} = columns_{number}(first_point + {point}u)[{load}];\n");
        weights += &format!("let weights{index} = weight_{which}({expert}, line{index}, unit);\n");
        if !op.is_packed() {
            inputs.insert("let x = input(start + unit * UNIT, valid_in(unit));\n".to_owned());
            *product = format!("dot_eight(weights{index}, x)");
            continue;
        }
        let gap = run_gap(weight);
        inputs.insert(format!("let x{gap} = run_inputs(start, unit, {gap}u);\nlet halves{gap} = half_sums(x{gap});\n"));
        *product = format!("dot_run(weights{index}, x{gap})");
        if weight.packing.as_ref().is_some_and(|packing| Block::of(packing.format).bias.is_some()) {
            *product += &format!(" + dot(weights{index}.biases, halves{gap})");
        }
    }
    let code = BodyCode::new(shader, epilogue, true);
    shader.declare(&fill(
        include_str!("matvec.wgsl"),
        &[
            ("n", &number.to_string()),
            ("lines", &lines),
            ("weights", &weights),
            ("inputs", &inputs.into_iter().collect::<String>()),
            ("products", &products.join(", ")),
            ("columns", &columns.join(", ")),
            ("coordinates", &code.coordinates("point", 1..epilogue.dims.len())),
            ("epilogue", &code.point()),
        ],
    ));
}
