// Merges what the blocks of `wide.cu` have left, which is too much for the last of them to read alone.
//
// The grid's x is as there, and its y counts the rows of a set. A thread has one piece of a row.

KERNEL(THREADS) attention_merge(const Problem p, const Sharing sharing) {
    Rows rows(p);
    release_next();
    await_inputs();
    i32 row = blockIdx.y, piece = threadIdx.x, blocks = sharing.blocks(rows.keys(p, p.length(rows.sequence)));
    if (blocks == 1 || row >= rows.count || piece >= PIECES) return;
    write_piece(p, rows, row, piece, merge<16>(sharing.siblings(), blocks, row, piece));
}
