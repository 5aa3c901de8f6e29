// One pass of a stable merge sort, which joins WAYS sorted runs into one. Each thread finds the place of one element
// by counting, in every run, the elements that come before it.

// How many elements of a run precede `key`; with `or_equal`, also those that equal it.
fn count_before(row: u32, start: u32, key: Element, or_equal: bool) -> u32 {
    var low = start;
    var high = min(start + args.run, args.length);
    while low < high {
        let middle = low + (high - low) / 2u;
        let other = load_input(input_at(row, position(row, middle)));
        if select(precedes(other, key), !precedes(key, other), or_equal) {
            low = middle + 1u;
        } else {
            high = middle;
        }
    }
    return low - start;
}

fn run(group: u32, thread: u32) {
    var row = group * THREADS + thread;
    let index = divmod(&row, args.length);
    if row >= args.rows {
        return;
    }
    let own = position(row, index);
    let key = load_input(input_at(row, own));
    let own_run = index / args.run;
    let first_run = own_run - own_run % WAYS;
    var place = first_run * args.run + index % args.run;
    for (var other = first_run; other < min(first_run + WAYS, divide_up(args.length, args.run)); other++) {
        if other != own_run {
            place += count_before(row, other * args.run, key, other < own_run);
        }
    }
    store_order(order_at(row, place), i32(own));
}
