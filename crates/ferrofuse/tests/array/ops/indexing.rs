//! Reading and writing by slices and by indices.

use ferrofuse::s;

use super::harness::{case, check};

#[test]
fn slices() {
    check(&[
        case!(ALL, "a[1, ::-1, 1:-1:2]", |a| a.slice(s![1, ..;-1, 1..-1;2])),
        case!(ALL, "assign(m, s[:, ::-2], c)", |m, c| m.slice_update(s![.., ..;-2], c)),
        case!(ALL, "assign(m, s[1:, 2], 1)", |m| m.slice_update(s![1.., 2], 1)),
        case!(ALL, "a[..., start:start + 3]", |a, start| a.slice_at(-1, start, &[3])),
        case!(ALL, "assign(a, s[..., start:start + 1], c)", |a, start, c| a.slice_update_at(-1, start, c)),
        case!(FLOATS, "assign(square, s[1:4, 3:4], c)", |square, c| square.slice_update_at(.., &[1, -2].into(), c)),
    ]);
}

#[test]
fn gathers() {
    check(&[
        case!(ALL, "a.take(i, -1)", |a, i| a.take(i, -1)),
        case!(FLOATS, "n.take(start, 0)", |n, start| n.take(start, 0)),
        case!(ALL, "np.take_along_axis(m, each, 1)", |m, each| m.take_along_axis(each, 1)),
        case!(FLOATS, "np.take_along_axis(v[None], each, 1)", |v, each| v.expand_dims(0).take_along_axis(each, 1)),
        case!(ALL, "a[:, j, i]", |a, i, j| a.gather([2, 1], &[i, j])),
        case!(FLOATS, "a[j, :, i]", |a, i, j| a.gather([0, 2], &[j, i])),
        case!(FLOATS, "image[:, j, :, j]", |image, j| image.gather([1, 3], &[j, j])),
    ]);
}

#[test]
fn scatters() {
    check(&[
        case!(ALL, "assign(m, s[:, j], c)", |m, j, c| m.scatter(1, &[j], c)),
        case!(FLOATS, "assign(a, s[j, :, i], c[:, 0])", |a, i, j, c| a.scatter([0, 2], &[j, i], c.flatten())),
        case!(NUMBERS, "at(np.add, square, i, v)", |square, i, v| square.scatter_add(0, &[i], v)),
        case!(NUMBERS, "at(np.add, a, s[:, j, i], 2)", |a, i, j| a.scatter_add([2, 1], &[i, j], 2)),
        case!(ALL, "at(np.minimum, square, i, y)", |square, i, y| square.scatter_min(0, &[i], y)),
        case!(ALL, "at(np.maximum, square, i, y)", |square, i, y| square.scatter_max(0, &[i], y)),
        case!(ALL, "assign(m, (np.c_[:len(m)], each), c)", |m, each, c| m.put_along_axis(each, c, 1)),
        case!(NUMBERS, "at(np.add, m, (np.c_[:len(m)], each), c)", |m, each, c| m.add_along_axis(each, c, 1)),
        case!(ALL, "assign(m, s[:, start], c[:, 0])", |m, start, c| m.put(1, &[start], c)),
    ]);
}
