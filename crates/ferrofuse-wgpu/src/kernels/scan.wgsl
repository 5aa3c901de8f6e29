// A running combination. Each thread of a team totals a stretch of a line, and then runs through it again from the
// total of the stretches before it. The totals are kept as bits, since not every driver keeps bools right.
var<workgroup> totals: array<$bits, THREADS>;

fn run(group: u32, thread: u32) {
    let line = (group * THREADS + thread) / TEAM;
    let outer = line / args.inner;
    let inner = line % args.inner;
    let each = divide_up(args.length, TEAM);
    let first = thread % TEAM * each;
    let end = select(0u, min(first + each, args.length), line < args.lines);

    var running = identity();
    if TEAM > 1u {
        var total = identity();
        for (var index = first; index < end; index++) {
            total = combine(total, load_input(input_at(outer, inner, index)));
        }
        totals[thread] = encode_$element(total);
        workgroupBarrier();
        for (var before = thread - thread % TEAM; before < thread; before++) {
            running = combine(running, decode_$element(totals[before]));
        }
    }
    for (var index = first; index < end; index++) {
        let element = load_input(input_at(outer, inner, index));
        running = select(combine(running, element), element, index == 0u);
        store_out(out_at(outer, inner, index), running);
    }
}
