//! Fourier transforms. `fft.rs` has long ones.

use ferrofuse::complex as z;
use ferrofuse::fft::{self, FftOptions, Norm, StftOptions};

use super::harness::{case, check};

fn lengths(lengths: &[usize]) -> FftOptions {
    FftOptions::new().lengths(lengths)
}

#[test]
fn transforms() {
    check(&[
        case!(SINGLE, "pairs(np.fft.fft(z(m, v)))", |m, v| fft::fft(&z(m, v), -1).view_as_real()),
        case!(SINGLE, "pairs(np.fft.ifft(z(n, 1), 4, 0, 'ortho'))", |n| fft::ifft_with(
            &z(n, &n.ones_like()),
            0,
            lengths(&[4]).norm(Norm::Ortho)
        )
        .view_as_real()),
        case!(SINGLE, "pairs(np.fft.rfft(m))", |m| fft::rfft(m, -1).view_as_real()),
        case!(SINGLE, "pairs(np.fft.rfftn(m, (2, 4), (1, 0), 'forward'))", |m| fft::rfftn_with(
            m,
            [1, 0],
            lengths(&[2, 4]).norm(Norm::Forward)
        )
        .view_as_real()),
        case!(SINGLE, "np.fft.irfft(z(m, v), 7)", |m, v| fft::irfft_with(&z(m, v), -1, FftOptions::new().length(7))),
        case!(SINGLE, "np.fft.irfft2(z(m, v))", |m, v| fft::irfft2(&z(m, v))),
        case!(SINGLE, "pairs(np.fft.ifftn(np.fft.fft2(a), axes=(0, 2)))", |a| fft::ifftn(&fft::fft2(a), [0, 2])
            .view_as_real()),
    ]);
}

#[test]
fn frequencies() {
    check(&[
        case!(SINGLE, "np.fft.fftfreq(5, 0.1) * v", |v| fft::fftfreq(5, 0.1) * v),
        case!(SINGLE, "np.fft.rfftfreq(9, 0.1) * v", |v| fft::rfftfreq(9, 0.1) * v),
        case!(NUMBERS, "np.fft.fftshift(a)", |a| fft::fftshift(a, ..)),
        case!(FLOATS, "np.fft.ifftshift(a, 2)", |a| fft::ifftshift(a, 2)),
    ]);
}

#[test]
fn short_time_transforms() {
    check(&[
        case!(
            SINGLE,
            "pairs(t(m.ravel()).stft(8, 3, 5, t(v), normalized=True, return_complex=True).numpy())",
            |m, v| fft::stft(&m.flatten(), &StftOptions::new(8).hop_length(3).window(v).norm(Norm::Ortho))
                .view_as_real()
        ),
        case!(SINGLE, "pairs(t(z(m, v)).stft(4, 2, pad_mode='constant', return_complex=True).numpy())", |m, v| {
            fft::stft(&z(m, v), &StftOptions::new(4).hop_length(2).pad_mode(None).onesided(false)).view_as_real()
        }),
        case!(SINGLE, "t(z(a, m)).istft(5, 2, window=t(v + 6), length=10)", |a, m, v| fft::istft(
            &z(a, m),
            &StftOptions::new(5).hop_length(2).window(&(v + 6)).length(10)
        )),
    ]);
}
