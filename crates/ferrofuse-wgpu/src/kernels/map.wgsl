// A body without reductions: EACH points for a thread, which lie a workgroup apart.
fn run(group: u32, thread: u32) {
    for (var turn = 0u; turn < EACH; turn++) {
        let point = (group * EACH + turn) * THREADS + thread;
        if point < $count {
            $code
        }
    }
}
