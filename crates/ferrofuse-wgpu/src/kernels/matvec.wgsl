// The groups of one epilogue of a matrix-vector product. A team takes a point, and computes the columns that it loads.
fn share_$n(group: u32, thread: u32) {
    let lane = thread % TEAM;
    for (var round = 0u; round < ROUNDS; round++) {
        let wanted = ((group * ROUNDS + round) * THREADS + thread) / TEAM;
        let point = min(wanted, POINTS_$n - 1u);
        let columns = columns_$n(point);
        var sums = array<vec4<f32>, ROWS>();
        // What earlier chunks of steps have added up to.
        var earlier = array<vec4<f32>, ROWS>();
        for (var step = 0u; step < STEPS; step++) {
            let at = (step * TEAM + lane) * 8u;
            let valid = select(remaining(DEPTH, at), 8u, DEPTH % (8u * TEAM) == 0u);
            let weights = array($weights);
            for (var row = 0u; row < ROWS; row++) {
                let x = input(row, at, valid);
                sums[row] += vec4($products);
                if STEPS > CHUNK_STEPS && step % CHUNK_STEPS == CHUNK_STEPS - 1u {
                    earlier[row] += sums[row];
                    sums[row] = vec4(0.0);
                }
            }
        }
        // Lane `r` finishes row `r`.
        var mine = vec4(0.0);
        for (var row = 0u; row < ROWS; row++) {
            let sum = select(sums[row], earlier[row] + sums[row], STEPS > CHUNK_STEPS);
            mine = select(mine, team_sum(thread, sum), row == lane);
        }
        if lane < ROWS && wanted < POINTS_$n {
            finish_$n(lane, point, mine);
        }
    }
}

fn columns_$n(point: u32) -> vec4<u32> {
    $coordinates
    return vec4($columns);
}

fn finish_$n(c0: u32, point: u32, local: vec4<f32>) {
    $coordinates
    $epilogue
}
