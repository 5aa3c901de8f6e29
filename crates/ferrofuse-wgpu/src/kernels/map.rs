//! Element-wise work and row reductions.

use ferrofuse_ir::{Body, Expr};

use super::{BUSY_THREADS, CHUNK_TERMS, team_for};
use crate::plan::{Grid, OverLimit, Planner, Step};
use crate::shader::{BodyCode, Shader, fill};

/// The elements of a row that a thread takes when there are threads to spare.
const MIN_EACH: usize = 8;

/// The number of rows, and the points of each.
pub(super) fn shape(body: &Body) -> (usize, usize) {
    let (outer, row) = body.split_dims();
    (outer.iter().product(), row.iter().product())
}

/// The threads for each row. Where neighbours in memory belong to different rows, so do neighbouring threads.
fn team(body: &Body) -> usize {
    let (outer, _) = body.split_dims();
    let (rows, length) = shape(body);
    let across = outer.iter().rposition(|&size| size > 1).filter(|_| rows >= 32);
    let along = body.dims.iter().rposition(|&size| size > 1);
    let is_unit = |axis: Option<usize>| axis.is_some_and(|axis| body.loads().any(|load| load.at.strides[axis] == 1));
    if body.size() <= 2 * BUSY_THREADS {
        // So little work takes as long as its slowest thread.
        team_for(length, 1)
    } else if is_unit(across) && !is_unit(along) {
        1
    } else {
        team_for(length, MIN_EACH)
    }
}

/// Into how many runs each row should be cut, if it is too long for one team.
pub(crate) fn runs_wanted(body: &Body) -> Option<usize> {
    let ((rows, length), team) = (shape(body), team(body));
    let each = length / team;
    let to_fill = if each > 16 * MIN_EACH { (BUSY_THREADS / (rows * team)).min(each / MIN_EACH) } else { 1 };
    Some(to_fill.max(each.div_ceil(CHUNK_TERMS))).filter(|&runs| runs > 1)
}

/// Declares `run_rows(group, thread)`, and gives the loop iterations of a thread in one call.
pub(super) fn declare_rows(shader: &mut Shader, body: &Body, team: usize, fixed: bool) -> usize {
    let code = BodyCode::new(shader, body, fixed);
    let (count, row) = (code.count(0..body.dims.len() - body.row_axes), code.row(shader, team));
    shader.constants(&[("ROW_TEAM", team)]);
    shader.declare(&fill(include_str!("rows.wgsl"), &[("count", &count), ("code", &row)]));
    let passes = 1 + body.instrs.iter().filter(|instr| matches!(instr.expr, Expr::Reduce(..))).count();
    passes * shape(body).1.div_ceil(team) * (1 + BodyCode::inner_trips(body))
}

/// A body as one shader.
pub(crate) fn step(planner: &Planner, body: &Body) -> Result<Step, OverLimit> {
    let mut shader = Shader::new(planner);
    if body.row_axes > 0 {
        let team = team(body);
        let grid = Grid::of_teams(shape(body).0, team, declare_rows(&mut shader, body, team, false));
        return shader.finish("fn run(group: u32, thread: u32) { run_rows(group, thread); }\n", grid);
    }
    let (code, axes) = (BodyCode::new(&mut shader, body, false), 0..body.dims.len());
    let point = code.coordinates("point", axes.clone()) + &code.point();
    let kernel = fill(include_str!("map.wgsl"), &[("count", &code.count(axes)), ("code", &point)]);
    // A GPU starts workgroups more slowly than it streams the few bytes that one point each would give them.
    let each = if body.size() >= 16 * BUSY_THREADS { MIN_EACH } else { 1 };
    shader.constants(&[("EACH", each)]);
    let trips = each * (1 + body.instrs.len() / 8 + BodyCode::inner_trips(body));
    shader.finish(&kernel, Grid::of_teams(body.size().div_ceil(each), 1, trips))
}
