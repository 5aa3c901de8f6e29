//! What the benchmarks share: a buffer of random numbers, and the timing of a replayed graph.

use std::time::Instant;

use ferrofuse_ir::conformance::Rng;
use ferrofuse_ir::{Backend, Binding, DType, Launch, Memory, Result, Scalar};

/// A buffer of bf16 numbers that lie within `spread` of 0. Its size is a multiple of 8 MiB.
pub fn random_pool(backend: &dyn Backend, bytes: usize, spread: f64) -> Result<Memory> {
    let mut rng = Rng(0);
    let numbers = (0..1 << 22).map(|_| Scalar::from_f64(DType::BF16, rng.uniform(-spread, spread)));
    let pattern: Vec<u8> = numbers.flat_map(|number| (number.bits() as u16).to_le_bytes()).collect();
    let pool = backend.allocate(bytes)?;
    let at = |offset| Binding { memory: pool.clone(), offset };
    backend.write(&at(0), &pattern)?;
    for offset in (pattern.len()..bytes).step_by(pattern.len()) {
        backend.copy(&at(0), &at(offset), pattern.len())?;
    }
    Ok(pool)
}

/// The median microseconds of a graph of these launches.
pub fn graph_micros(backend: &dyn Backend, launches: Vec<Launch>) -> Result<f64> {
    const SAMPLE_MICROS: f64 = 3e3;
    let recording = backend.record(launches)?;
    let replays = |times: usize| -> Result<f64> {
        let start = Instant::now();
        (0..times).try_for_each(|_| backend.replay(&recording))?;
        backend.wait(&backend.fence()?)?;
        Ok(start.elapsed().as_secs_f64() * 1e6 / times as f64)
    };
    replays(1)?;
    let times = (SAMPLE_MICROS / replays(1)?).ceil() as usize;
    let mut samples = (0..5).map(|_| replays(times)).collect::<Result<Vec<_>>>()?;
    samples.sort_by(f64::total_cmp);
    Ok(samples[2])
}
