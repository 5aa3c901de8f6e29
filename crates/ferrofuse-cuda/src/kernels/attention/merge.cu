// Merges the split-KV partial results of `wide.cu`, which are too large for its last block to read alone.
//
// The grid's x is as there, and its y counts the rows of a set. A thread has one piece of a row.

KERNEL(THREADS) attention_merge(const Problem p, const SplitKv split_kv) {
    Rows rows(p);
    pdl_launch_dependents();
    pdl_wait();
    i32 row = blockIdx.y, piece = threadIdx.x, blocks = split_kv.blocks(rows.keys(p, p.length(rows.sequence)));
    if (blocks == 1 || row >= rows.count || piece >= PIECES) return;
    write_piece(p, rows, row, piece, merge<16>(split_kv.partials(), blocks, row, piece));
}
