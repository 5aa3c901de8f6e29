// Updates of T, combined by Op into the places that indices of type Index name, in a fixed order and without atomics.

struct Replace {
    static DEVICE T of(T, T update) { return update; }
};

// One thread makes all updates of a line serially.
KERNEL(256) scatter_serial(Lines<Index> indices, Lines<T> updates, T* target, i64 extent) {
    pdl_wait();
    const i64 line = (i64)blockIdx.x * 256 + threadIdx.x, inner = updates.inner;
    if (line >= updates.count) return;
    target += line / inner * extent * inner + line % inner;
    for (i64 j = 0; j < updates.length; j++) {
        const i64 index = indices.start(line)[j * indices.step];
        if (index < 0 || index >= extent) continue;
        target[index * inner] = Op::of(target[index * inner], updates.start(line)[j * updates.step]);
    }
}

// `order` sorts each line of the indices, or one line for all that share them. The thread at the first of a run of
// equal indices makes the updates of that run.
KERNEL(256) scatter_sorted(Lines<Index> indices, Lines<T> updates, T* target, i64 extent, const i32* order) {
    pdl_wait();
    const i64 thread = (i64)blockIdx.x * 256 + threadIdx.x, inner = updates.inner, length = updates.length;
    if (thread >= updates.count * length) return;
    const i64 outer = thread / (length * inner), line = outer * inner + thread % inner;
    order += (indices.inner_step == 0 ? outer : line) * length;
    const Index* line_indices = indices.start(line);
    const auto index_at = [&](i64 rank) -> i64 { return line_indices[order[rank] * indices.step]; };
    i64 rank = thread / inner % length;
    const i64 index = index_at(rank);
    if (index < 0 || index >= extent || (rank > 0 && index_at(rank - 1) == index)) return;
    target += (outer * extent + index) * inner + thread % inner;
    const T* values = updates.start(line);
    T value = *target;
    for (; rank < length && index_at(rank) == index; rank++) value = Op::of(value, values[order[rank] * updates.step]);
    *target = value;
}
