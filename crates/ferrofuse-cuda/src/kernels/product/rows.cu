// Which rows of the product a block takes, and their expert. ROUTING names the strategy.
//
// `input_start` and `expert_of` are generated. With a routing, `Rows` is made after pdl_wait.

DEVICE int row_tile() { return SPLIT_K ? blockIdx.y : blockIdx.y + gridDim.y * blockIdx.z; }

#if ROUTING == UNROUTED
// Neighbouring rows.
struct Rows {
    int first, count;

    DEVICE Rows(const Args& a) : first(ROWS * row_tile()), count(min(ROWS, a.rows - first)) {}
    DEVICE int row(int member) const { return first + member; }
    DEVICE int input_row(int member, int) const { return row(member); }
    DEVICE int expert(const Args&, int) const { return 0; }
};
#elif ROUTING == BY_TOKEN
// One row of the epilogue. Where that sums over SUMMED_EXPERTS rows of the product, each of its loads has a row and an
// expert.
struct Rows {
    int token, count;

    DEVICE Rows(const Args& a) : token(row_tile()), count(token * SUMMED_EXPERTS < a.rows) {}
    DEVICE int row(int) const { return token; }
    DEVICE int input_row(int, int load) const { return SUMMED_EXPERTS == 1 ? token : token * SUMMED_EXPERTS + load; }
    DEVICE int expert(const Args& a, int load) const { return expert_of(a, input_row(0, load)); }
};
#else
// Rows that are routed to the same expert.
struct Rows {
    int count, shared_expert;

    static DEVICE int* members() {
        __shared__ int rows[ROWS];
        return rows;
    }

#if ROUTING == SCANNED
    // The grid has a block for each row. Among the rows of one expert, the block of every ROWS-th one takes that row
    // and those after it, up to ROWS. The other blocks get no rows.
    DEVICE Rows(const Args& a) : shared_expert(expert_of(a, row_tile())) {
        const int own = row_tile(), lane = threadIdx.x % 32;
        int experts[SCANNED_ROWS / 32], before = 0, after = 0;
        EACH(SCANNED_ROWS / 32, 1) experts[i] = 32 * i + lane < a.rows ? expert_of(a, 32 * i + lane) : -1;
        EACH(SCANNED_ROWS / 32, 1) {
            const bool matches = experts[i] == shared_expert, follows = matches && 32 * i + lane >= own;
            const u32 followers = __ballot_sync(ALL_LANES, follows);
            const int member = after + __popc(followers & (1u << lane) - 1);
            if (follows && member < ROWS && threadIdx.x < 32) members()[member] = 32 * i + lane;
            before += __popc(__ballot_sync(ALL_LANES, matches) & ~followers);
            after += __popc(followers);
        }
        count = before % ROWS == 0 ? min(after, ROWS) : 0;
    }
#else
    // The rows come from the table that group.cu has written.
    DEVICE Rows(const Args& a) {
        const i32* entry = a.groups + (i64)row_tile() * (2 + ROWS);
        count = entry[0], shared_expert = entry[1];
        if (threadIdx.x < ROWS) members()[threadIdx.x] = entry[2 + threadIdx.x];
    }
#endif

    // These need a barrier after the constructor.
    DEVICE int row(int member) const { return members()[member]; }
    DEVICE int input_row(int member, int) const { return row(member); }
    DEVICE int expert(const Args&, int) const { return shared_expert; }
};
#endif
