// Indexed updates in their given order, without atomic arithmetic. Each element of the target belongs to one thread,
// which goes through all the indices of its line and applies those that are its own.
fn run(group: u32, thread: u32) {
    var outer = group * THREADS + thread;
    let inner = divmod(&outer, args.inner);
    let owner = divmod(&outer, args.owners);
    if outer >= args.outer {
        return;
    }
    for (var update = 0u; update < args.count; update++) {
        let index = index_of(indices_at(outer, inner, update));
        if index < args.extent && (index & (args.owners - 1u)) == owner {
            let at = into_at(outer, inner, 0u, index);
            store_into(at, combine(load_into(at), load_updates(updates_at(outer, inner, update))));
        }
    }
}
