// A body with reductions: a team of threads for each row. Spare teams repeat the last row, so that they reach every
// barrier.
fn run_rows(group: u32, thread: u32) {
    let team_rank = thread % ROW_TEAM;
    let wanted = (group * THREADS + thread) / ROW_TEAM;
    let is_active = wanted < $count;
    let row = min(wanted, $count - 1u);
    $code
}
