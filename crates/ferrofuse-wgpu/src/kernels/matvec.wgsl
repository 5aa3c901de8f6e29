// The groups of one epilogue of a matrix-vector product. A team takes EACH points of ROWS rows, and computes the
// columns that they load. That is up to four lines of weights, which share each load of the input.
fn epilogue_group_$n(group: u32, thread: u32) {
    let team_rank = thread / SPREAD % TEAM;
    let team = thread / (SPREAD * TEAM) + thread % SPREAD;
    for (var round = 0u; round < ROUNDS; round++) {
        var wanted = ((group * ROUNDS + round) * TEAMS + team) / SUMMED_EXPERTS;
        let first_point = divmod(&wanted, divide_up(POINTS_$n, EACH_$n)) * EACH_$n;
        let first_row = select(0u, min(wanted, args.row_sets - 1u) * SUMMED_EXPERTS + team % SUMMED_EXPERTS, BY_ROW);
        let expert = expert_of(first_row);
        let first_start = input_start(first_row);
        $lines
        var sums = array<vec4<f32>, ROWS>();
        // What earlier chunks of steps have added up to.
        var earlier = array<vec4<f32>, ROWS>();
        for (var step = 0u; step < STEPS; step++) {
            let unit = step * TEAM + team_rank;
            if IS_PACKED && DEPTH % (UNIT * TEAM) != 0u && unit >= DEPTH / UNIT {
                break;
            }
            $weights
            for (var row = 0u; row < ROWS; row++) {
                let start = select(input_start(row), first_start, BY_ROW);
                $inputs
                sums[row] += vec4($products);
                if STEPS > CHUNK_STEPS && step % CHUNK_STEPS == CHUNK_STEPS - 1u {
                    earlier[row] += sums[row];
                    sums[row] = vec4(0.0);
                }
            }
        }
        // Each thread of the team finishes one point of one row.
        var mine = vec4(0.0);
        for (var row = 0u; row < ROWS; row++) {
            let sum = select(sums[row], earlier[row] + sums[row], STEPS > CHUNK_STEPS);
            mine = select(mine, team_sum(thread, sum), row == team_rank / EACH_$n);
        }
        let point = first_point + team_rank % EACH_$n;
        let local = loaded(thread, rotated(mine, team_rank % EACH_$n * COLUMNS_$n));
        let is_real = team < TEAMS && wanted < args.row_sets && point < POINTS_$n;
        if is_real && team % SUMMED_EXPERTS == 0u && team_rank < ROWS * EACH_$n {
            finish_$n(wanted + team_rank / EACH_$n, point, local);
        }
    }
}

fn columns_$n(wanted: u32) -> vec4<u32> {
    let point = min(wanted, POINTS_$n - 1u);
    $coordinates
    return vec4($columns);
}

fn finish_$n(c0: u32, point: u32, local: Loaded) {
    $coordinates
    $epilogue
}
