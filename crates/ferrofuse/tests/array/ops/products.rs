//! Matrix products, contractions and convolutions.

use ferrofuse::{ConvOptions, einsum};

use super::harness::{case, check};

#[test]
fn matrix_products() {
    check(&[
        case!(NUMBERS, "m @ n", |m, n| m.matmul(n)),
        case!(FLOATS, "n @ m", |n, m| n.matmul(m)),
        case!(NUMBERS, "a @ stacked", |a, stacked| a.matmul(stacked)),
        case!(FLOATS, "a @ v", |a, v| a.matmul(v)),
        case!(FLOATS, "v @ stacked", |v, stacked| v.matmul(stacked)),
        case!(FLOATS, "v @ y", |v, y| v.matmul(y)),
        case!(NUMBERS, "n @ a[j]", |n, a, j| n.gather_matmul(a, j)),
        case!(NUMBERS, "np.outer(c, v)", |c, v| c.outer(v)),
        case!(NUMBERS, "np.inner(a, m)", |a, m| a.inner(m)),
        case!(NUMBERS, "np.vecdot(a, m)", |a, m| a.vecdot(m)),
        case!(NUMBERS, "np.kron(v, m)", |v, m| v.kron(m)),
        case!(NUMBERS, "np.tensordot(a, n, ([1, 2], [1, 0]))", |a, n| a.tensordot(n, [1, 2], [1, 0])),
        case!(FLOATS, "np.tensordot(n, a, (0, 2))", |n, a| n.tensordot(a, 0, -1)),
    ]);
}

#[test]
fn einstein_sums() {
    check(&[
        case!(NUMBERS, "np.einsum('bij,bkj->kbi', a, b)", |a, b| einsum("bij,bkj->kbi", &[a, b])),
        case!(FLOATS, "np.einsum('kj,ji', m, n)", |m, n| einsum("kj,ji", &[m, n])),
        case!(NUMBERS, "np.einsum('ii', square)", |square| einsum("ii", &[square])),
        case!(FLOATS, "np.einsum('ii,ji->ij', square, m)", |square, m| einsum("ii,ji->ij", &[square, m])),
        case!(FLOATS, "np.einsum('...j,...j->...', a, m)", |a, m| einsum("...j,...j->...", &[a, m])),
        case!(FLOATS, "np.einsum('i...k->k...', a)", |a| einsum("i...k->k...", &[a])),
        case!(FLOATS, "np.einsum('ij,ij->j', m, c)", |m, c| einsum("ij,ij->j", &[m, c])),
        case!(FLOATS, "np.einsum('bij,k->ki', a, v)", |a, v| einsum("bij,k->ki", &[a, v])),
        case!(NUMBERS, "np.einsum('ij,jk,k', n, m, v)", |n, m, v| einsum("ij,jk,k", &[n, m, v])),
        case!(FLOATS, "np.einsum('ij, j, j -> ij', m, v, y)", |m, v, y| einsum("ij, j, j -> ij", &[m, v, y])),
    ]);
}

#[test]
fn convolutions() {
    check(&[
        case!(NUMBERS, "conv(signal, taps)", |signal, taps| signal.conv1d(taps)),
        case!(FLOATS, "conv(signal, taps, stride=2, padding=1, dilation=3)", |signal, taps| signal
            .conv1d_with(taps, ConvOptions::new().stride([2]).padding([1]).dilation([3]))),
        case!(FLOATS, "conv(signal, thin_taps, padding=2, groups=2)[:, :-2:3]", |signal, thin_taps| signal
            .conv1d_with(thin_taps, ConvOptions::new().uneven_padding([(2, 0)]).stride([3]).groups(2))),
        case!(NUMBERS, "conv(image, kernel)", |image, kernel| image.conv2d(kernel)),
        case!(FLOATS, "conv(image, half_kernel, stride=(1, 2), dilation=(2, 1), groups=2)", |image, half_kernel| image
            .conv2d_with(half_kernel, ConvOptions::new().stride([1, 2]).dilation([2, 1]).groups(2))),
        case!(FLOATS, "conv(image, thin_kernel, stride=2, padding=(1, 0), groups=4)", |image, thin_kernel| image
            .conv2d_with(thin_kernel, ConvOptions::new().stride([2, 2]).padding([1, 0]).groups(4))),
        case!(NUMBERS, "conv(volume, cube, stride=(1, 2, 1), padding=1)", |volume, cube| volume
            .conv3d_with(cube, ConvOptions::new().stride([1, 2, 1]).padding([1; 3]))),
    ]);
}

#[test]
fn transposed_convolutions() {
    check(&[
        case!(NUMBERS, "transposed(signal, taps, stride=3, output_padding=1)", |signal, taps| signal
            .conv_transpose1d(taps, ConvOptions::new().stride([3]).output_padding([1]))),
        case!(
            FLOATS,
            "transposed(signal, thin_taps, stride=2, dilation=2, padding=3, groups=2)",
            |signal, thin_taps| {
                signal.conv_transpose1d(thin_taps, ConvOptions::new().stride([2]).dilation([2]).padding([3]).groups(2))
            }
        ),
        case!(FLOATS, "transposed(image, kernel, stride=(1, 2), padding=1)", |image, kernel| image
            .conv_transpose2d(kernel, ConvOptions::new().stride([1, 2]).padding([1, 1]))),
        case!(FLOATS, "transposed(volume, cube, stride=2)", |volume, cube| volume
            .conv_transpose3d(cube, ConvOptions::new().stride([2; 3]))),
    ]);
}
