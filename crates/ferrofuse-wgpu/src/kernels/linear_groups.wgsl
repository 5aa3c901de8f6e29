// Groups rows by their expert, into row tiles of TILE rows that are padded with -1. Each workgroup takes one expert.
//
// An expert's row tiles start at `rows before it / TILE + expert`. That leaves room for those before it, at the price
// of some empty row tiles, and needs no prefix sum over the experts.
var<workgroup> counts: array<vec2<u32>, THREADS>;

fn run(expert: u32, thread: u32) {
    // The rows of earlier experts, and those of this one.
    var seen = vec2(0u);
    for (var row = thread; row < args.all_rows; row += THREADS) {
        let other = expert_of(row / args.rows);
        seen += vec2(u32(other < expert), u32(other == expert));
    }
    counts[thread] = seen;
    workgroupBarrier();
    var total = vec2(0u);
    var rank = 0u;
    for (var other = 0u; other < THREADS; other++) {
        rank = select(rank, total.y, other == thread);
        total += counts[other];
    }

    let start = (total.x / TILE + expert) * TILE;
    for (var row = thread; row < args.all_rows; row += THREADS) {
        if expert_of(row / args.rows) == expert {
            store_members(members_at(start + rank), i32(row));
            rank++;
        }
    }
    let end = ((total.x + total.y) / TILE + expert + 1u) * TILE;
    for (var place = start + total.y + thread; place < end; place += THREADS) {
        store_members(members_at(place), -1i);
    }
}
