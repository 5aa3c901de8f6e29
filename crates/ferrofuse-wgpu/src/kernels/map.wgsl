// A body without reductions: one thread for each point.
fn run(group: u32, thread: u32) {
    let point = group * THREADS + thread;
    if point < $count {
        $code
    }
}
