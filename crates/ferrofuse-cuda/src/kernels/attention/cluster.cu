// Merges the partial results of a thread block cluster through distributed shared memory, on sm_90a. The CLUSTER blocks
// send theirs to the first with `st.async`, which signals an mbarrier there.
//
// That takes a fraction of the time of a merge through global memory, so split-KV pays for short contexts too.

struct Inbox {
    Partial parts[CLUSTER];
    MBarrier filled;

    // Every thread of the cluster calls this before anything is sent.
    DEVICE void open() {
        if (threadIdx.x == 0) {
            filled.init(1);
            asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        }
        __syncwarp();
        asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
    }

    // The address of the same thing in the first block.
    DEVICE static u32 in_first_block(const void* own) {
        u32 address;
        asm("mapa.shared::cluster.u32 %0, %1, 0;" : "=r"(address) : "r"(shared_address(own)));
        return address;
    }

    DEVICE void send(i32 row, i32 piece, Piece merged) {
        const Partial& part = parts[blockIdx.y % CLUSTER];
        const f32* sums = merged.sums.at;
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];"
                     ::"r"(in_first_block(&part.sums[row][piece])), "f"(sums[0]), "f"(sums[1]), "f"(sums[2]),
                     "f"(sums[3]), "r"(in_first_block(&filled))
                     : "memory");
        if (piece != 0) return;
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1,%2}, [%3];"
                     ::"r"(in_first_block(&part.stats[row])), "f"(merged.max_score), "f"(merged.total),
                     "r"(in_first_block(&filled))
                     : "memory");
    }

    // Waits until `senders` blocks have sent every piece of their rows.
    DEVICE void receive(const Rows& rows, i32 senders) {
        if (threadIdx.x == 0) filled.arrive_expect_tx(senders * rows.count * (PIECES * 16 + sizeof(float2)));
        filled.wait(0);
    }
};

// Like `finish`, with a merge in each cluster first.
template <int PARTS>
DEVICE void finish_in_clusters(const Problem& p, const Rows& rows, const Partial* parts, SplitKv split_kv, Split own,
                               Inbox& inbox) {
    i32 count = PARTS;
    if (own.count > 1) {
        each_piece(rows, [&](i32 row, i32 piece) { inbox.send(row, piece, merge<PARTS>(parts, PARTS, row, piece)); });
        if (own.index % CLUSTER != 0) return;
        parts = inbox.parts;
        count = min(own.count - own.index, CLUSTER);
        inbox.receive(rows, count);
        own.index /= CLUSTER;
        own.count = divide_up(own.count, CLUSTER);
    }
    finish<(PARTS > CLUSTER ? PARTS : CLUSTER)>(p, rows, parts, count, split_kv, own);
}
