//! What convolutions cost in kernels and memory, and their adjoints over many shapes.

use ferrofuse::{Array, ConvOptions, DType, Device, compile, eval, vjp};

use crate::support::{added_peak, assert_close, evaluated, floats, launches, noisy, on_own_stream};

fn same_size() -> ConvOptions<2> {
    ConvOptions::new().padding([1, 1])
}

/// wgpu runs the epilogue of a convolution as a kernel of its own.
fn fuses_convolutions() -> bool {
    !Device::current().to_string().starts_with("wgpu")
}

#[test]
fn a_norm_a_residual_and_an_activation_join_a_convolution() {
    on_own_stream(|_| {
        let (x, scale, shift) = (noisy(&[2, 9, 11, 24], 1), noisy(&[24], 2), noisy(&[24], 3));
        let weight = noisy(&[24, 3, 3, 24], 4);
        let finish = |y: Array| (y * &scale + &shift + &x).maximum(0);
        let fused = finish(x.conv2d_with(&weight, same_size()));
        assert_eq!(launches(&fused), if fuses_convolutions() { 1 } else { 2 });
        assert_eq!(floats(&fused), floats(&finish(evaluated(x.conv2d_with(&weight, same_size())))));
    });
}

#[test]
fn a_bias_an_activation_and_a_residual_join_large_products_on_the_cpu() {
    Device::cpu().scope(|| {
        on_own_stream(|_| {
            let (x, up, down) = (noisy(&[3, 70, 40], 1), noisy(&[700, 40], 2), noisy(&[700, 40], 3));
            let (first, second) = (noisy(&[700], 4), noisy(&[40], 5));
            let layer = |after: fn(Array) -> Array| {
                let hidden = (after(x.matmul(&up.t())) + &first).tanh();
                after(hidden.matmul(&down)) + &second + &x
            };
            let fused = layer(|product| product);
            assert_eq!(launches(&fused), 2);
            assert_eq!(floats(&fused), floats(&layer(evaluated)));
        })
    });
}

#[test]
fn no_patches_are_written_out() {
    on_own_stream(|_| {
        let (x, weight) = (noisy(&[1, 96, 96, 16], 1), noisy(&[16, 3, 3, 16], 2));
        let peak = added_peak(|| eval(&x.conv2d_with(&weight, same_size())).unwrap());
        assert!(peak <= 2 * x.nbytes(), "{peak} bytes for a result of {}", x.nbytes());

        // 537 MB, which are only planned.
        let large = Array::zeros(&[8, 512, 512, 64], DType::F32);
        let weight = noisy(&[64, 3, 3, 64], 3);
        let planned = compile(|x: &Array| x.conv2d_with(&weight, same_size())).memory(&large).unwrap();
        assert!(planned <= large.nbytes() * 21 / 10, "{planned} bytes are planned");
    });
}

/// Every small setting, with groups and an output padding. The expected values are the definition's sums.
#[test]
fn transposed_convolutions_of_every_small_setting() {
    for number in 0..360usize {
        let digit = |place: usize, base: usize| number / place % base;
        let (taps, stride, dilation, count) = (1 + digit(1, 5), 1 + digit(5, 4), 1 + digit(20, 3), 1 + digit(60, 3));
        let (before, after, extra) = (digit(180, 2) * (number % 7), number % 2, number % 11 % stride.max(dilation));
        let full = (count - 1) * stride + (taps - 1) * dilation + 1 + extra;
        let Some(size @ 1..) = full.checked_sub(before + after) else { continue };
        let options = ConvOptions::new().stride([stride]).dilation([dilation]).groups(2).output_padding([extra]);
        let (input, weight) = (noisy(&[1, count, 2], 1), noisy(&[4, taps, 1], 2));
        let got = input.conv_transpose1d(&weight, options.uneven_padding([(before, after)]));

        let (x, w, mut want) = (floats(&input), floats(&weight), vec![0.0; 4 * full]);
        for window in 0..count {
            for tap in 0..taps {
                for output in 0..4 {
                    want[4 * (window * stride + tap * dilation) + output] +=
                        x[2 * window + output / 2] * w[output * taps + tap];
                }
            }
        }
        assert_close(&floats(&got), &want[4 * before..4 * (before + size)], 1e-5);
    }
}

/// Each shape takes another set of phases. The expected values are the definition's sums.
#[test]
fn gradients_for_any_stride_dilation_and_padding() {
    let windows = [(1, 3, 1), (2, 3, 1), (3, 2, 1), (4, 2, 1), (5, 3, 1), (7, 4, 1), (3, 2, 2), (2, 4, 2), (3, 1, 3)];
    for (number, (taps, stride, dilation)) in windows.into_iter().enumerate() {
        let (size, (before, after)) = (8 + number % 3, [(0, 0), (1, 4), (5, 0), (2, 2)][number % 4]);
        let options = ConvOptions::new().stride([stride]).dilation([dilation]).uneven_padding([(before, after)]);
        let operands = (noisy(&[1, size, 2], 1), noisy(&[1, taps, 2], 2));
        let count = (size + before + after - (taps - 1) * dilation - 1) / stride + 1;
        let cotangent = noisy(&[1, count, 1], 3);
        let (y, gradients) = vjp(|(x, w): &(Array, Array)| x.conv1d_with(w, options), &operands, &cotangent);

        let (x, w, g) = (floats(&operands.0), floats(&operands.1), floats(&cotangent));
        let (mut want_y, mut want_x, mut want_w) = (vec![0.0; count], vec![0.0; x.len()], vec![0.0; w.len()]);
        for (window, tap) in (0..count).flat_map(|window| (0..taps).map(move |tap| (window, tap))) {
            let Some(place) = (window * stride + tap * dilation).checked_sub(before).filter(|&at| at < size) else {
                continue;
            };
            for (at_x, at_w) in (0..2).map(|channel| (2 * place + channel, 2 * tap + channel)) {
                want_y[window] += x[at_x] * w[at_w];
                want_x[at_x] += g[window] * w[at_w];
                want_w[at_w] += g[window] * x[at_x];
            }
        }
        assert_close(&floats(&y), &want_y, 1e-5);
        assert_close(&floats(&gradients.0), &want_x, 1e-5);
        assert_close(&floats(&gradients.1), &want_w, 1e-5);
    }
}
