// The arguments of every kernel of the gated delta rule.
//
// The source fixes T, KEY_HEADS, VALUE_HEADS, KEY_SIZE and VALUE_SIZE.

// Each field takes eight bytes.
struct Problem {
    View<T> q, k, v;
    View<f32> g, beta;
    f32* state;
    T* out;
    alignas(8) i32 tokens;
};

// One value head of one sequence, numbered in the order of their states in memory.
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
    DEVICE f32* state(const Problem& p) const { return p.state + (i64)number * KEY_SIZE * VALUE_SIZE; }
    DEVICE T* out(const Problem& p, i32 token) const {
        return p.out + ((sequence() * (i64)p.tokens + token) * VALUE_HEADS + value_head()) * VALUE_SIZE;
    }
};
