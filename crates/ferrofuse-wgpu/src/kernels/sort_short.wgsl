// The stable order of short rows, in one pass. Each thread counts the elements of its row that come before its own.
fn run(group: u32, thread: u32) {
    var row = group * THREADS + thread;
    let index = divmod(&row, args.length);
    if row >= args.rows {
        return;
    }
    let key = load_input(input_at(row, index));
    var place = 0u;
    for (var position = 0u; position < args.length; position++) {
        let other = load_input(input_at(row, position));
        place += u32(select(precedes(other, key), !precedes(key, other), position < index));
    }
    store_order(order_at(row, place), i32(index));
}
