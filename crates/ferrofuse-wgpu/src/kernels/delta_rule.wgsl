// The gated delta rule, token by token, with the state in registers.
//
// Columns of the state are independent. A team takes four of them, and each of its threads eight rows.
const QUADS = (VALUE_SIZE + 3u) / 4u;

struct Token { q: Eight, k: Eight, v: vec4<f32>, decay: f32, beta: f32 }

fn load_token(head: vec3<u32>, token: u32, row: u32, columns: vec4<u32>) -> Token {
    let rows = select(remaining(KEY_SIZE, row), 8u, KEY_SIZE == 8u * TEAM);
    let v = v_at(head.x, head.y, head.z, token, 0u) + columns;
    return Token(
        load8_q(q_at(head.x, head.y, head.z, token, row), rows),
        load8_k(k_at(head.x, head.y, head.z, token, row), rows),
        vec4(load_v(v.x), load_v(v.y), load_v(v.z), load_v(v.w)),
        exp_f32(load_g(g_at(head.x, head.y, head.z, token))),
        load_beta(beta_at(head.x, head.y, head.z, token)),
    );
}

fn squared_length(x: Eight) -> f32 {
    return dot(x[0], x[0]) + dot(x[1], x[1]);
}

// Four rows of the state, after the token has written to them.
fn updated(rows: mat4x4<f32>, k: vec4<f32>, change: vec4<f32>) -> mat4x4<f32> {
    return rows + mat4x4(change * k.x, change * k.y, change * k.z, change * k.w);
}

fn run(group: u32, thread: u32) {
    let wanted = (group * THREADS + thread) / TEAM;
    let is_active = wanted < args.teams;
    var batch = min(wanted, args.teams - 1u);
    let first_column = divmod(&batch, QUADS) * 4u;
    let member = divmod(&batch, args.members);
    let key_head = divmod(&batch, args.heads);
    let head = vec3(batch, key_head, member);
    let columns = min(first_column + vec4(0u, 1u, 2u, 3u), vec4(VALUE_SIZE - 1u));
    let row = thread % TEAM * 8u;
    let slot = slot_of(batch);
    let has_state = slot < args.slots;

    var state = array<mat4x4<f32>, 2>();
    for (var index = 0u; index < 8u; index++) {
        if has_state && row + index < KEY_SIZE {
            let at = state_at(batch, key_head, member, 0u, slot, row + index, 0u) + columns;
            let loaded = vec4(load_state(at.x), load_state(at.y), load_state(at.z), load_state(at.w));
            state[index / 4u][index % 4u] = loaded;
        }
    }

    var next = load_token(head, 0u, row, columns);
    for (var number = 0u; number < args.tokens; number++) {
        var token = next;
        if number + 1u < args.tokens {
            next = load_token(head, number + 1u, row, columns);
        }
        if NORMALIZES {
            let squares = team_sum(thread, vec4(squared_length(token.q), squared_length(token.k), 0.0, 0.0));
            token.q *= inverseSqrt(squares.x + NORM_EPS);
            token.k *= inverseSqrt(squares.y + NORM_EPS);
        }
        let decayed = array(state[0] * token.decay, state[1] * token.decay);
        let recalled = team_sum(thread, decayed[0] * token.k[0] + decayed[1] * token.k[1]);
        let change = token.beta * (token.v - recalled);
        state = array(updated(decayed[0], token.k[0], change), updated(decayed[1], token.k[1], change));
        let result = select(vec4(0.0), team_sum(thread, state[0] * token.q[0] + state[1] * token.q[1]), has_state);
        for (var index = 0u; index < 4u; index++) {
            if is_active && row == 0u && first_column + index < VALUE_SIZE {
                store_out(out_at(batch, key_head, member, number, first_column + index), rounded(result[index]));
            }
        }
    }

    for (var index = 0u; index < 32u; index++) {
        let place = vec2(row + index / 4u, first_column + index % 4u);
        if is_active && has_state && place.x < KEY_SIZE && place.y < VALUE_SIZE {
            let at = state_at(batch, key_head, member, 0u, slot, place.x, place.y);
            store_state(at, state[index / 16u][index / 4u % 4u][index % 4u]);
        }
    }
}
