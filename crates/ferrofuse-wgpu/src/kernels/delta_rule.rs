//! The gated delta rule.

use ferrofuse_ir::{DeltaRule, Layout, Tensor};

use super::team_for;
use crate::plan::{Grid, Operand, OverLimit, Planner, Region, Role};
use crate::shader::{Combine, narrowed};

/// The threads of a workgroup. Small ones spread the few teams of one sequence over a large GPU.
const THREADS: usize = 64;

/// The tokens of one dispatch, which takes them one after the other.
const MAX_TOKENS: usize = 2048;

/// The common axes are the batch, the key heads, the value heads that share one, and the tokens. The
/// state has one more, for the slots that a sequence can have.
pub(crate) fn plan(planner: &mut Planner, op: &DeltaRule) -> Result<(), OverLimit> {
    let ([batch, tokens, key_heads, key_size], [_, _, value_heads, value_size]) = (op.q.dims(), op.v.dims());
    let members = value_heads / key_heads;
    let operand = |name, role, tensor: &Tensor| {
        let [b, t, h] = tensor.strides();
        let (key_head, member) = if role == Role::Read8 { (h, 0) } else { (h * members as i64, h) };
        let common = [(batch, b), (key_heads, key_head), (members, member), (tokens, t)];
        Operand::new(name, role, tensor, common.into_iter().chain(tensor.layout.axes().skip(3)))
    };
    let out = Tensor { param: op.out, layout: Layout::contiguous(&op.v.layout.shape) };
    let own = if op.slots.is_some() { [1, op.states] } else { [batch, 1] };
    let mut state = Layout::contiguous(&[own[0], own[1], value_heads, key_size, value_size]).select([0, 0, 2, 1, 3, 4]);
    (state.strides[0], state.strides[1]) = (if op.slots.is_some() { 0 } else { state.strides[0] }, 0);
    let slots = op.slots.as_ref().map(|slots| {
        let repeats = [(key_heads, 0), (members, 0), (tokens, 0)];
        Operand::new("slots", Role::Read, slots, slots.layout.axes().chain(repeats))
    });
    let operands = [
        operand("state", Role::Update, &Tensor { param: op.state, layout: state }),
        operand("out", Role::Write, &out),
        operand("q", Role::Read8, &op.q),
        operand("k", Role::Read8, &op.k),
        operand("v", Role::Read, &op.v),
        operand("g", Role::Read, &op.g),
        operand("beta", Role::Read, &op.beta),
    ];
    planner.in_pieces(&Region::new(4, operands.into_iter().chain(slots)), 3, MAX_TOKENS, &|planner, region| {
        plan_region(planner, region, op.normalizes)
    })
}

fn plan_region(planner: &mut Planner, region: &Region, normalizes: bool) -> Result<(), OverLimit> {
    let [batch, heads, members, tokens, slots, key_size, value_size] = region.dims();
    let (team, teams) = (team_for(key_size, 8), batch * heads * members * value_size.div_ceil(4));
    let mut shader = region.shader(planner);
    shader.constants(&[("TEAM", team), ("KEY_SIZE", key_size), ("VALUE_SIZE", value_size)]);
    shader.flag("NORMALIZES", normalizes);
    shader.declare(&format!("const NORM_EPS = {:e}f;\n", DeltaRule::NORM_EPS));
    shader.sizes(&[("teams", teams), ("heads", heads), ("members", members), ("tokens", tokens), ("slots", slots)]);
    let slot = region.find("slots").map_or("0u", |_| "encode_i32(load_slots(slots_at(batch, 0u, 0u, 0u)))");
    shader.function("slot_of(batch: u32) -> u32", slot);
    shader.function("rounded(x: f32) -> f32", &narrowed(planner.dtype(region.operands[1].tensor.param), "x"));
    shader.team_function("team_sum", Combine::Sums, 1..team);
    let grid =
        Grid { groups: teams.div_ceil(THREADS / team), threads: THREADS, work: 512 * tokens, trips: 16 * tokens };
    planner.push(shader.finish(include_str!("delta_rule.wgsl"), grid)?);
    Ok(())
}
