// A place in an operand of a convolution, or the distance between two: in elements, and along each padded axis.
struct Position {
    i64 offset;
    i32 padded[3];
};
