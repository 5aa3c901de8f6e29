// An [outer, length, inner] tensor seen as outer · inner lines along its middle axis.

template <class T> struct Lines {
    const T* first;
    i64 count, length, inner, outer_step, step, inner_step;

    DEVICE const T* start(i64 line) const { return first + line / inner * outer_step + line % inner * inner_step; }

    // Where a line starts in a row-major tensor of the same shape.
    DEVICE i64 contiguous_start(i64 line) const { return line / inner * length * inner + line % inner; }
};
