//! Ops on complex numbers. Each case makes them from real inputs, and gives its result as pairs.

use ferrofuse::{Complex32, complex as z, concatenate, s, r#where};

use super::harness::{case, check};

#[test]
fn arithmetic() {
    check(&[
        case!(SINGLE, "pairs(z(m, v) * z(v, c) - z(c, m))", |m, v, c| (z(m, v) * z(v, c) - z(c, m)).view_as_real()),
        case!(SINGLE, "pairs(z(v, c) / z(c, v) / 2)", |v, c| (z(v, c) / z(c, v) / 2).view_as_real()),
        case!(SINGLE, "pairs(-z(v, c).conj() * 2j + v)", |v, c| (-z(v, c).conj() * (2.0 * Complex32::I) + v)
            .view_as_real()),
        case!(SINGLE, "pairs(z(v, c) ** (0.5 - 0.25j))", |v, c| z(v, c)
            .power(Complex32::new(0.5, -0.25))
            .view_as_real()),
        case!(SINGLE, "abs(z(v, c)) + np.angle(z(v, c))", |v, c| z(v, c).abs() + z(v, c).angle()),
        case!(SINGLE, "z(m, v) == z(m, v[::-1])", |m, v| z(m, v).equal(z(m, &v.flip(0)))),
        case!(SINGLE, "pairs(z(m, v) @ z(n, 1))", |m, v, n| z(m, v).matmul(&(n + Complex32::I)).view_as_real()),
    ]);
}

#[test]
fn functions() {
    check(&[
        case!(SINGLE, "pairs(np.sqrt(z(v, c)))", |v, c| z(v, c).sqrt().view_as_real()),
        case!(SINGLE, "pairs(np.exp(z(v, c) / 2))", |v, c| (z(v, c) / 2).exp().view_as_real()),
        case!(SINGLE, "pairs(np.log1p(z(v, c) / 6))", |v, c| (z(v, c) / 6).log1p().view_as_real()),
        case!(SINGLE, "pairs(np.tan(z(v, c)))", |v, c| z(v, c).tan().view_as_real()),
        case!(SINGLE, "pairs(1 / (1 + np.exp(-z(v, c) / 2)))", |v, c| (z(v, c) / 2).sigmoid().view_as_real()),
    ]);
}

#[test]
fn reductions_and_rearrangements() {
    check(&[
        case!(SINGLE, "z(m, v).var(1) + z(m, v).cumsum(1).mean(1).imag", |m, v| z(m, v).var(1)
            + z(m, v).cumsum(1).mean(1).imag()),
        case!(SINGLE, "pairs((z(m, v) / 3).prod(1))", |m, v| (z(m, v) / 3).prod(1).view_as_real()),
        case!(SINGLE, "pairs(np.concatenate([z(m, v).T[i].reshape(4, -1), m.T[:2]]))", |m, v, i| concatenate(
            &[z(m, v).copy().t().take(i, 0).flatten_axes(0, 1), m.t().slice(s![..2])],
            0
        )
        .view_as_real()),
        case!(SINGLE, "pairs(at(np.add, np.where(m > 0, z(m, v), 1), s[:, j], 1j))", |m, v, j| r#where(
            &m.greater(0),
            z(m, v),
            1
        )
        .scatter_add(1, &[j], Complex32::I)
        .view_as_real()),
    ]);
}
