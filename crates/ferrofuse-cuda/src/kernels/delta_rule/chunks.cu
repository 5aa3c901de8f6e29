// The gated delta rule in chunks of 64 tokens: what its two kernels pass between them.
//
// With G the running sum of g in a chunk, and D[i, j] = e^(G[i] - G[j]) for i >= j and else 0, the first kernel finds
// for all chunks at once
//
//     inverse = (I + strictly_lower(β K Kᵀ ⊙ D))⁻¹ diag(β)        scores = Q Kᵀ ⊙ D
//
// and the second carries the state S from each chunk to the next:
//
//     U = inverse (V - e^G K S)        O = e^G Q S + scores U        S ← e^G[last] S + Kᵀ (e^(G[last] - G) U)
//
// No exponent is positive, so nothing overflows. Tokens past the end have β = 0 and g = 0, and change nothing.

constexpr int CHUNK = 64, BLOCKS = CHUNK / 16;

// A lower triangle. The 16 x 16 blocks above the diagonal are neither written nor read.
typedef T Triangle[CHUNK][CHUNK];

struct alignas(16) Decays {
    // e^G, and e^(G[last] - G).
    f32 since_start[CHUNK], until_end[CHUNK];
};

// One of each for every head and chunk.
struct Scratch {
    Decays* decays;
    Triangle* inverse;
    Triangle* scores;
};

DEVICE i64 scratch_index(const Problem& p, Head head, i32 chunk) {
    return (i64)head.number * divide_up(p.tokens, CHUNK) + chunk;
}
