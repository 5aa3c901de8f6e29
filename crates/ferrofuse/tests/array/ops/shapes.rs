//! Ops that create, rearrange, join and extend arrays.

use ferrofuse::{Array, PadMode, broadcast_arrays, concatenate, meshgrid, meshgrid_ij, stack};

use super::harness::{case, check};

#[test]
fn creation() {
    check(&[
        case!(ALL, "np.zeros((2, 3), v.dtype)", |v| Array::zeros(&[2, 3], v.dtype())),
        case!(ALL, "np.ones(3, v.dtype)", |v| Array::ones(&[3], v.dtype())),
        case!(ALL, "np.zeros_like(m)", |m| m.zeros_like()),
        case!(ALL, "np.ones_like(m)", |m| m.ones_like()),
        case!(ALL, "np.full_like(m, 2.5)", |m| m.full_like(2.5)),
        case!(FLOATS, "np.linspace(-1, 2.5, 6, dtype=v.dtype)", |v| Array::linspace(-1.0, 2.5, 6, v.dtype())),
        case!(ALL, "np.eye(3, dtype=v.dtype)", |v| Array::eye(3, v.dtype())),
        case!(ALL, "np.tri(3, dtype=v.dtype)", |v| Array::tri(3, v.dtype())),
        case!(ALL, "np.meshgrid(v, c)[0]", |v, c| meshgrid([v, c])[0].clone()),
        case!(FLOATS, "np.meshgrid(v, c, v, indexing='ij')[1]", |v, c| meshgrid_ij([v, c, v])[1].clone()),
    ]);
}

#[test]
fn views() {
    check(&[
        case!(ALL, "a.reshape(5, -1)", |a| a.reshape(&[5, -1])),
        case!(FLOATS, "a.flatten()", |a| a.flatten()),
        case!(FLOATS, "t(a).flatten(0, 1)", |a| a.flatten_axes(0, 1)),
        case!(ALL, "c.squeeze()", |c| c.squeeze(..)),
        case!(FLOATS, "stacked.squeeze(-3)", |stacked| stacked.squeeze(-3)),
        case!(FLOATS, "np.expand_dims(m, (-1, 1))", |m| m.expand_dims([-1, 1])),
        case!(ALL, "a.transpose(2, 0, 1)", |a| a.transpose([2, 0, 1])),
        case!(FLOATS, "a.T", |a| a.t()),
        case!(FLOATS, "a.swapaxes(0, -2)", |a| a.swapaxes(0, -2)),
        case!(FLOATS, "np.moveaxis(a, 0, -1)", |a| a.moveaxis(0, -1)),
        case!(ALL, "np.broadcast_to(c, (2, 3, 4))", |c| c.broadcast_to(&[2, 3, 4])),
        case!(ALL, "np.flip(a, (0, 2))", |a| a.flip([0, 2])),
        case!(FLOATS, "t(a.ravel()).unflatten(0, (-1, 5)).mT", |a| a
            .flatten()
            .unflatten(0, &[-1, 5])
            .matrix_transpose()),
        case!(FLOATS, "np.broadcast_arrays(c, v)[1]", |c, v| broadcast_arrays([c, v])[1].clone()),
        case!(FLOATS, "m.copy()", |m| m.copy()),
    ]);
}

#[test]
fn joining_and_splitting() {
    check(&[
        case!(ALL, "np.concatenate([a, b], 1)", |a, b| concatenate(&[a, b], 1)),
        case!(ALL, "np.concatenate([c, m, c], -1)", |c, m| concatenate(&[c, m, c], -1)),
        case!(ALL, "np.stack([m, x], -1)", |m, x| stack(&[m, x], -1)),
        case!(FLOATS, "np.stack([v, y, v])", |v, y| stack(&[v, y, v], 0)),
        case!(ALL, "np.split(a, 3, 1)[2]", |a| a.split::<3>(1)[2].clone()),
        case!(FLOATS, "np.split(a, [1, -1], 2)[1]", |a| a.split_at(&[1, -1], 2).remove(1)),
    ]);
}

#[test]
fn padding_and_repeating() {
    check(&[
        case!(ALL, "np.pad(m, [(1, 0), (0, 2)])", |m| m.pad(&[(1, 0), (0, 2)])),
        case!(NUMBERS, "np.pad(c, 1, constant_values=7)", |c| c.pad_constant(&[(1, 1); 2], 7)),
        case!(ALL, "np.pad(c, [(2, 1), (0, 2)], 'edge')", |c| c.pad_with(&[(2, 1), (0, 2)], PadMode::Edge)),
        case!(FLOATS, "np.pad(c, [(6, 5), (1, 0)], 'reflect')", |c| c.pad_with(&[(6, 5), (1, 0)], PadMode::Reflect)),
        case!(FLOATS, "np.pad(v, (11, 7), 'symmetric')", |v| v.pad_with(&[(11, 7)], PadMode::Symmetric)),
        case!(FLOATS, "np.pad(v, (7, 6), 'wrap')", |v| v.pad_with(&[(7, 6)], PadMode::Wrap)),
        case!(ALL, "np.tile(c, (2, 2, 3))", |c| c.tile(&[2, 2, 3])),
        case!(FLOATS, "np.tile(m, 2)", |m| m.tile(&[2])),
        case!(ALL, "np.repeat(m, 2, 0)", |m| m.repeat(2, 0)),
        case!(ALL, "np.roll(m, -7, 1)", |m| m.roll(-7, 1)),
        case!(FLOATS, "np.roll(a, 1, 1)", |a| a.roll(1, 1)),
    ]);
}

#[test]
fn diagonals() {
    check(&[
        case!(ALL, "np.tril(x, 1)", |x| x.tril(1)),
        case!(ALL, "np.triu(a, -1)", |a| a.triu(-1)),
        case!(ALL, "a.diagonal()", |a| a.diagonal()),
        case!(FLOATS, "a.diagonal(-1, 2, 1)", |a| a.diagonal_with(-1, [2, 1])),
        case!(FLOATS, "m.diagonal(9)", |m| m.diagonal_with(9, [0, 1])),
        case!(ALL, "np.diag(v, -1)", |v| v.diag(-1)),
        case!(FLOATS, "np.diag(m, 1)", |m| m.diag(1)),
        case!(ALL, "m.trace()", |m| m.trace()),
    ]);
}
