//! Keeps long sums accurate: partial sums are taken in `f32`, and added up in `f64`.

/// Adds rows of `lanes` sums, `stride` apart, to their totals, and replaces each sum by its rounded total.
pub(crate) unsafe fn add_to_totals(sums: *mut f32, stride: usize, lanes: usize, totals: &mut [f64]) {
    for (row, totals) in totals.chunks_mut(lanes).enumerate() {
        // SAFETY: the caller vouches for a row of sums for each row of totals.
        let sums = unsafe { std::slice::from_raw_parts_mut(sums.add(row * stride), lanes) };
        for (sum, total) in sums.iter_mut().zip(totals) {
            *total += f64::from(*sum);
            *sum = *total as f32;
        }
    }
}
