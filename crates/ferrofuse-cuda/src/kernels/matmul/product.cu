// A batched product of matrices of T with any strides.

struct Product {
    const T *lhs, *rhs;
    T* out;
    // Null, or which of `experts` matrices each product takes. Then the right strides of the batch are the routing's.
    const i32* routing;
    i64 experts, expert_step;
    i64 m, n, k, lhs_steps[2], rhs_steps[2];
    // The size, the left stride and the right stride of each batch axis, the innermost first.
    i64 batch[BATCH_AXES][3];
};

// The operands of one product of the batch.
struct Matrices {
    const T *lhs, *rhs;
    T* out;
    i64 expert;
};

DEVICE Matrices matrices(const Product& p, u32 index) {
    T* out = p.out + index * p.m * p.n;
    i64 left = 0, right = 0;
    UNROLL for (int axis = 0; axis < BATCH_AXES; axis++) {
        const u32 size = p.batch[axis][0];
        left += index % size * p.batch[axis][1];
        right += index % size * p.batch[axis][2];
        index /= size;
    }
    if (!p.routing) return {p.lhs + left, p.rhs + right, out, 0};
    const i64 expert = max(min((i64)p.routing[right], p.experts - 1), 0ll);
    return {p.lhs + left, p.rhs + expert * p.expert_step, out, expert};
}
