// The arguments of every kernel of the gated delta rule.
//
// The source fixes T, KEY_HEADS, VALUE_HEADS, KEY_SIZE and VALUE_SIZE, and whether there are SLOTS.

// Each field takes eight bytes.
struct Problem {
    View<T> q, k, v;
    View<f32> g, beta;
    f32* state;
    T* out;
    const i32* slots;
    i64 slot_stride;
    alignas(8) i32 tokens, states;
};

// One value head of one sequence, numbered by sequence and then by head.
struct Head {
    u32 number;

    DEVICE i32 sequence() const { return number / VALUE_HEADS; }
    DEVICE i32 value_head() const { return number % VALUE_HEADS; }
    DEVICE i32 key_head() const { return number % VALUE_HEADS / (VALUE_HEADS / KEY_HEADS); }

    DEVICE const T* q(const Problem& p, i32 token) const { return p.q.at(sequence(), token, key_head()); }
    DEVICE const T* k(const Problem& p, i32 token) const { return p.k.at(sequence(), token, key_head()); }
    DEVICE const T* v(const Problem& p, i32 token) const { return p.v.at(sequence(), token, value_head()); }
    DEVICE f32 g(const Problem& p, i32 token) const { return *p.g.at(sequence(), token, value_head()); }
    DEVICE f32 beta(const Problem& p, i32 token) const { return *p.beta.at(sequence(), token, value_head()); }
    DEVICE T* out(const Problem& p, i32 token) const {
        return p.out + ((sequence() * (i64)p.tokens + token) * VALUE_HEADS + value_head()) * VALUE_SIZE;
    }

    // Null if the slot is out of range. That is read past L1, so a read before pdl_wait leaves no stale line there.
    DEVICE f32* state(const Problem& p) const {
        const u32 slot = SLOTS ? *(const volatile i32*)(p.slots + sequence() * p.slot_stride) : sequence();
        if (SLOTS && slot >= p.states) return nullptr;
        return p.state + ((i64)slot * VALUE_HEADS + value_head()) * KEY_SIZE * VALUE_SIZE;
    }

    // The block writes the output of a sequence without a state, for COUNT columns.
    template <int COUNT> DEVICE void write_zeros(const Problem& p, int first_column) const {
        const int column = first_column + threadIdx.x % COUNT;
        if (column >= VALUE_SIZE) return;
        for (i32 token = threadIdx.x / COUNT; token < p.tokens; token += blockDim.x / COUNT) out(p, token)[column] = {};
    }
};
