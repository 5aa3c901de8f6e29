//! Assigns the rows of a product to blocks, by expert if it is routed, and generates what `rows.cu` needs for that.

use ferrofuse_ir::{Layout, Param, Product, Tensor};

use crate::kernels::body::{self, Arguments};
use crate::plan::{Arg, Dispatch, LaunchPlan, defines};

/// The most rows for which each block looks through the routing by itself.
const SCANNED_ROWS: usize = 128;
/// From this many experts for each row on, rows are not grouped.
const SPARSE_EXPERTS_PER_ROW: usize = 4;
/// The most experts whose counts the grouping keeps in shared memory.
const MAX_GROUPED_EXPERTS: usize = 8192;

/// How a block finds its rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Routing {
    /// It takes neighbouring rows.
    Unrouted,
    /// It takes one row, or so many rows of one token whose results the epilogue sums.
    ByToken { summed_experts: usize },
    /// It looks for the other rows of one row's expert.
    Scanned,
    /// A launch before has grouped the rows by expert.
    Grouped,
}

pub fn experts(op: &Product) -> usize {
    op.weights[0].matrix.layout.shape[0]
}

impl Routing {
    /// The strategy for a product whose epilogues are all pointwise.
    pub fn choose(op: &Product) -> Routing {
        if op.routing.is_none() {
            Routing::Unrouted
        } else if rarely_shares_experts(op) || experts(op) > MAX_GROUPED_EXPERTS {
            Routing::ByToken { summed_experts: 1 }
        } else if op.rows() <= SCANNED_ROWS {
            Routing::Scanned
        } else {
            Routing::Grouped
        }
    }

    /// The tiles of up to `height` rows that the grid needs.
    pub fn tiles(self, op: &Product, height: usize) -> usize {
        match self {
            Routing::Unrouted => op.rows().div_ceil(height),
            Routing::ByToken { summed_experts } => op.rows() / summed_experts,
            Routing::Scanned => op.rows(),
            Routing::Grouped => (op.rows() / height + experts(op)).min(op.rows()),
        }
    }

    /// The rows of the product for each row of the epilogue.
    pub fn summed_experts(self) -> usize {
        if let Routing::ByToken { summed_experts } = self { summed_experts } else { 1 }
    }

    /// The definitions for `rows.cu`.
    pub fn constants(self) -> String {
        let number = match self {
            Routing::Unrouted => 0,
            Routing::ByToken { .. } => 1,
            Routing::Scanned => 2,
            Routing::Grouped => 3,
        };
        let names = defines(&[("UNROUTED", &0), ("BY_TOKEN", &1), ("SCANNED", &2), ("SCANNED_ROWS", &SCANNED_ROWS)]);
        names + &defines(&[("ROUTING", &number), ("SUMMED_EXPERTS", &self.summed_experts())])
    }
}

/// Whether so few rows go to the same expert that reading it again, mostly from the L2 cache, beats looking for them.
pub fn rarely_shares_experts(op: &Product) -> bool {
    SPARSE_EXPERTS_PER_ROW * op.rows() <= experts(op)
}

/// Appends the launch that groups rows into `tiles` tiles of `height`, and gives its table.
pub fn group(plan: &mut LaunchPlan, op: &Product, params: &[Param], [tiles, height]: [usize; 2]) -> Arg {
    let mut arguments = Arguments::new(params);
    arguments.name("rows", "i32", Arg::int(op.rows()));
    let function = expert_of(op, &mut arguments);
    let (declaration, values) = arguments.finish();
    let table = Arg::from(plan.scratch(4 * tiles * (2 + height)));
    plan.dispatch(Dispatch {
        source: [body::SUPPORT, &defines(&[("ROWS", &height)]), &declaration, &function, include_str!("group.cu")]
            .concat(),
        entry: "group_rows",
        grid: [1; 3],
        threads: 1024,
        shared_bytes: 4 * experts(op),
        args: vec![values, Arg::int(experts(op)), Arg::int(tiles), table.clone()],
    });
    table
}

/// The source of `expert_of`, if there is a routing. It bypasses the L1 cache, so a speculative call before `pdl_wait`
/// leaves no stale line there.
pub fn expert_of(op: &Product, arguments: &mut Arguments) -> String {
    let Some(Tensor { param, layout }) = &op.routing else { return String::new() };
    let mut each_row = layout.clone();
    each_row.push(op.rows() / layout.size(), 0);
    let (position, start) = (position(&each_row, arguments), arguments.pointer(*param, layout.offset));
    let experts = arguments.int("i32", experts(op));
    format!(
        "DEVICE int expert_of(const Args& a, int row) {{\n{position}    return clamped(__ldcg({start} + position), {experts});\n}}\n"
    )
}

/// The source of `input_start`, for rows that start at these positions of a parameter.
pub fn input_start(Tensor { param, layout }: &Tensor, arguments: &mut Arguments) -> String {
    let (position, start) = (position(layout, arguments), arguments.pointer(*param, layout.offset));
    format!("DEVICE const T* input_start(const Args& a, int row) {{\n{position}    return {start} + position;\n}}\n")
}

/// Statements that set `position` to that of element `row` of a layout, without its offset.
fn position(layout: &Layout, arguments: &mut Arguments) -> String {
    let mut statements = String::from("    i64 position = 0;\n");
    for (axis, (size, stride)) in layout.merged().axes().enumerate().rev() {
        let coordinate = if axis == 0 { "row".into() } else { arguments.divmod("row", "i32", size) };
        statements += &format!("    position += {coordinate} * {};\n", arguments.int("i64", stride));
    }
    statements
}
