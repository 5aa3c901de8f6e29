// The work on each chunk that does not need the state.
//
// A block is two warps. One multiplies K Kᵀ and the other Q Kᵀ, straight from memory: the order of a sum is free, so
// lane (g, t) loads columns 8t..8t + 8 of each 32. Then each thread finds one column of the inverse, in f32.

struct alignas(16) Shared {
    // g and its running sum, as powers of two.
    f32 g[CHUNK], sums[CHUNK];
    f32 beta[CHUNK];
    // The strictly lower triangle that is inverted.
    f32 system[CHUNK][CHUNK + 8];
};

// Blocks on and below the diagonal, by row.
typedef Tile Products[BLOCKS][CHUNK / 8];

// Rows g, g + 8 and so on of a chunk. The last token stands in for those past the end.
DEVICE void load_rows(Words (&rows)[CHUNK / 8], const T* from, i64 stride, i32 count, int column) {
    UNROLL for (int i = 0; i < CHUNK / 8; i++) {
        const T* row = rows_after(from + column, min(8 * i + fragment_row(), count - 1), stride);
        rows[i] = KEY_SIZE % 32 == 0 || column < KEY_SIZE ? *(const Words*)row : Words{};
    }
}

DEVICE void multiply(const Problem& p, Head head, i32 start, bool queries, Products& products) {
    const T* left_rows = queries ? head.q(p, start) : head.k(p, start);
    i64 left_stride = queries ? p.q.strides[1] : p.k.strides[1];
    _Pragma("unroll 1") for (int first = 0; first < KEY_SIZE; first += 32) {
        Words left[CHUNK / 8], right[CHUNK / 8];
        load_rows(left, left_rows, left_stride, p.tokens - start, first + 4 * fragment_column());
        load_rows(right, head.k(p, start), p.k.strides[1], p.tokens - start, first + 4 * fragment_column());
        UNROLL for (int word = 0; word < 4; word += 2) {
            UNROLL for (int i = 0; i < BLOCKS; i++) {
                const Words &upper = left[2 * i], &lower = left[2 * i + 1];
                Words a = {upper.at[word], lower.at[word], upper.at[word + 1], lower.at[word + 1]};
                UNROLL for (int j = 0; j < CHUNK / 8; j++) {
                    if (j / 2 <= i) mma(products[i][j], a, right[j].at[word], right[j].at[word + 1]);
                }
            }
        }
    }
}

DEVICE void sum_decays(Shared& shared, Decays& decays) {
    int token = threadIdx.x;
    f32 before = 0.f, after = 0.f;
    UNROLL for (int i = 0; i < CHUNK; i++) {
        if (i <= token) before += shared.g[i];
        else after += shared.g[i];
    }
    shared.sums[token] = before;
    decays.since_start[token] = fast_exp2(before);
    decays.until_end[token] = fast_exp2(after);
}

// Multiplies the products by D, and stores them as the scores or, times β, as the system.
DEVICE void store_products(Shared& shared, const Products& products, bool queries, Triangle& scores) {
    UNROLL for (int eighth = 0; eighth < CHUNK / 8; eighth++) {
        int row = 8 * eighth + fragment_row();
        f32 sum = shared.sums[row], beta = shared.beta[row];
        UNROLL for (int j = 0; j < CHUNK / 8; j++) {
            if (j / 2 > eighth / 2) continue;
            int column = 8 * j + fragment_column();
            f32 pair[2];
            UNROLL for (int n = 0; n < 2; n++) {
                f32 product = products[eighth / 2][j][eighth % 2 * 2 + n];
                bool lower = j < eighth || (j == eighth && column + n <= row);
                pair[n] = lower ? product * fast_exp2(sum - shared.sums[column + n]) : 0.f;
            }
            if (queries) *(u32*)&scores[row][column] = narrow2<T>(pair[0], pair[1]);
            else *(float2*)&shared.system[row][column] = {beta * pair[0], beta * pair[1]};
        }
    }
}

// Forward substitution. The columns of the second warp are zero in their first 32 rows, so it starts after those.
DEVICE void invert(const Shared& shared, Triangle& inverse) {
    int corner = 32 * warp_index();
    f32 x[CHUNK], beta = shared.beta[threadIdx.x];
    UNROLL for (int i = 0; i < CHUNK; i++) {
        if (i == 32 && corner) return;
        f32 value = i == lane_index() ? beta : 0.f;
        UNROLL for (int j = 0; j < CHUNK; j += 4) {
            if (j >= i) continue;
            Pack<f32, 4> factors = load<4>(&shared.system[corner + i][corner + j]);
            UNROLL for (int n = 0; n < 4; n++) {
                if (j + n < i) value = fmaf(-factors.at[n], x[j + n], value);
            }
        }
        x[i] = value;
        inverse[corner + i][threadIdx.x] = narrow<T>(value);
    }
}

// The grid counts value heads, then chunks, then sequences.
KERNEL(CHUNK, 4) delta_rule_prepare(const Problem p, const Scratch scratch) {
    __shared__ Shared shared;
    u32 chunks = divide_up(p.tokens, CHUNK), chunk = blockIdx.x / VALUE_HEADS % chunks;
    Head head{blockIdx.x / VALUE_HEADS / chunks * VALUE_HEADS + blockIdx.x % VALUE_HEADS};
    i64 index = scratch_index(p, head, chunk);
    i32 start = chunk * CHUNK, token = start + threadIdx.x;
    pdl_launch_dependents();
    pdl_wait();

    f32 g = token < p.tokens ? head.g(p, token) * LOG2_E : 0.f;
    f32 beta = token < p.tokens ? head.beta(p, token) : 0.f;
    bool queries = warp_index() == 1;
    Products products = {};
    multiply(p, head, start, queries, products);

    // This floor is already a decay of zero, and it keeps the differences of the sums finite and precise.
    shared.g[threadIdx.x] = g < -128.f ? -128.f : g;
    shared.beta[threadIdx.x] = beta;
    __syncthreads();
    sum_decays(shared, scratch.decays[index]);
    __syncthreads();
    store_products(shared, products, queries, scratch.scores[index]);
    __syncthreads();
    invert(shared, scratch.inverse[index]);
}
