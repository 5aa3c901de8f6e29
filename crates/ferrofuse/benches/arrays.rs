//! Times plain array code on the current device, and prints one JSON object of results.
//!
//! `arrays table` gives milliseconds for `f32` work, `arrays bandwidth` TB/s for large `bf16` kernels, `arrays attention`
//! microseconds for attention and the delta rule, and `arrays chain N` the cost of a graph of N ops. With the
//! features `fft` and `linalg`, `arrays numerics` gives milliseconds for transforms and factorisations.

use std::time::Instant;

use ferrofuse::fast::{AttentionOptions, gated_delta_rule, scaled_dot_product_attention};
use ferrofuse::{Array, Arrays, DType, Device, Result, async_eval, concatenate, eval, random, s};

type Rows = Vec<(&'static str, f64)>;

fn normal(shape: &[usize], dtype: DType) -> Result<Array> {
    let array = random::normal(&random::key(shape.iter().sum::<usize>() as u64), shape, dtype);
    eval(&array).map(|()| array)
}

/// The median seconds of one `work`, from building its graph to its end, in rounds of `calls` that are queued at once.
fn seconds<T: Arrays>(rounds: usize, calls: usize, work: impl Fn() -> T) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..=rounds {
        let start = Instant::now();
        for _ in 1..calls {
            async_eval(&work())?;
        }
        eval(&work())?;
        times.push(start.elapsed().as_secs_f64() / calls as f64);
    }
    // The first round is a warm-up.
    times.remove(0);
    times.sort_by(f64::total_cmp);
    Ok(times[rounds / 2])
}

fn softmax(x: &Array) -> Array {
    let powers = (x - x.max_keepdims(-1)).exp();
    &powers / powers.sum_keepdims(-1)
}

fn table() -> Result<Rows> {
    let (large, square, tiny) =
        (normal(&[4096, 4096], DType::F32)?, normal(&[1024, 1024], DType::F32)?, normal(&[4], DType::F32)?);
    let row = normal(&[1, 4096], DType::F32)?;
    let gelu = |x: &Array| 0.5 * x * (1.0 + (0.797_884_560_8 * (x + 0.044_715 * x * x * x)).tanh());
    Ok(vec![
        ("gelu", 1e3 * seconds(15, 1, || gelu(&large))?),
        ("softmax", 1e3 * seconds(15, 1, || softmax(&large))?),
        ("sum_axis_0", 1e3 * seconds(31, 1, || large.sum(0))?),
        ("sum_axis_1", 1e3 * seconds(31, 1, || large.sum(1))?),
        ("matmul", 1e3 * seconds(31, 1, || square.matmul(&square))?),
        ("matvec", 1e3 * seconds(31, 1, || row.matmul(&large.t()))?),
        ("matvec_transposed", 1e3 * seconds(31, 1, || row.matmul(&large))?),
        ("tiny_adds", 1e3 * seconds(1001, 1, || (0..100).fold(tiny.clone(), |x, _| x + 1.0))?),
    ])
}

fn bandwidth() -> Result<Rows> {
    let (x, weight) = (normal(&[32_768, 4096], DType::BF16)?, normal(&[4096], DType::BF16)?);
    let (y, angles) = (-&x, normal(&[32_768, 1, 64], DType::F32)?);
    let (cos, sin) = (angles.cos(), angles.sin());
    eval(&[&y, &cos, &sin])?;
    let wide = || x.astype(DType::F32);
    let rope = || {
        let heads = wide().reshape(&[32_768, 32, 128]);
        let (low, high) = (heads.slice(s![.., .., ..64]), heads.slice(s![.., .., 64..]));
        concatenate(&[&low * &cos - &high * &sin, &high * &cos + &low * &sin], -1)
    };
    let rate = |passes: usize, work: &dyn Fn() -> Array| -> Result<f64> {
        Ok((passes * x.nbytes()) as f64 / 1e12 / seconds(9, 50, || work().astype(DType::BF16))?)
    };
    Ok(vec![
        ("swiglu", rate(3, &|| wide() * wide().sigmoid() * &y)?),
        ("rms_norm", rate(2, &|| wide() * (wide().square().mean_keepdims(-1) + 1e-6).rsqrt() * &weight)?),
        ("rope", rate(2, &rope)?),
        ("softmax", rate(2, &|| softmax(&wide()))?),
    ])
}

fn attention() -> Result<Rows> {
    let causal = |heads: usize, size: usize| -> Result<f64> {
        let (q, k) = (normal(&[1, heads, 8192, size], DType::BF16)?, normal(&[1, heads / 4, 8192, size], DType::BF16)?);
        let (v, options) = (-&k, AttentionOptions::new().causal());
        eval(&v)?;
        Ok(1e6 * seconds(9, 10, || scaled_dot_product_attention(&q, &k, &v, &options))?)
    };
    let delta = |tokens: usize| -> Result<f64> {
        let q = normal(&[1, tokens, 16, 128], DType::BF16)? / 128f64.sqrt();
        let (v, gate) = (normal(&[1, tokens, 32, 128], DType::BF16)?, normal(&[1, tokens, 32], DType::F32)?);
        let (k, g, beta) = (q.slice(s![.., ..;-1]).copy(), gate.sigmoid().log(), (-gate).sigmoid());
        eval(&[&q, &k, &g, &beta])?;
        let state = || Array::zeros(&[1, 32, 128, 128], DType::F32);
        Ok(1e6 * seconds(9, 50, || gated_delta_rule(&q, &k, &v, &g, &beta, &state()))?)
    };
    Ok(vec![
        ("attention_128", causal(32, 128)?),
        ("attention_256", causal(16, 256)?),
        ("delta_rule_2048", delta(2048)?),
        ("delta_rule_8192", delta(8192)?),
    ])
}

#[cfg(all(feature = "fft", feature = "linalg"))]
fn numerics() -> Result<Rows> {
    use ferrofuse::{fft, linalg};
    let (real, complex) = (normal(&[256, 1024], DType::F32)?, normal(&[256, 1024, 2], DType::F32)?.view_as_complex());
    let square = normal(&[512, 512], DType::F32)?;
    let definite = square.matmul(&square.t()) + Array::eye(512, DType::F32) * 512;
    eval(&definite)?;
    Ok(vec![
        ("fft", 1e3 * seconds(201, 1, || fft::fft(&complex, -1))?),
        ("rfft", 1e3 * seconds(201, 1, || fft::rfft(&real, -1))?),
        ("cholesky", 1e3 * seconds(101, 1, || linalg::cholesky(&definite))?),
        ("svd", 1e3 * seconds(7, 1, || linalg::svd(&square))?),
    ])
}

/// The time to build and evaluate a graph of `ops` ops, and how much it raised the process's peak resident memory.
fn chain(ops: usize) -> Result<Rows> {
    let start = normal(&[4], DType::F32)?;
    let before = resident_peak_kb();
    let time = seconds(5, 1, || (0..ops / 2).fold(start.clone(), |x, _| (x + 1.0).tanh()))?;
    Ok(vec![("ms", 1e3 * time), ("kb", resident_peak_kb() - before)])
}

/// Known on Linux only.
fn resident_peak_kb() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    line.and_then(|line| line.trim_end_matches("kB").trim().parse().ok()).unwrap_or(0.0)
}

fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let rows = match words.first().map(String::as_str) {
        Some("bandwidth") => bandwidth()?,
        Some("attention") => attention()?,
        #[cfg(all(feature = "fft", feature = "linalg"))]
        Some("numerics") => numerics()?,
        Some("chain") => chain(words.get(1).and_then(|count| count.parse().ok()).unwrap_or(100_000))?,
        _ => table()?,
    };
    eprintln!("{}", Device::current().description());
    let fields: Vec<String> = rows.iter().map(|(name, value)| format!("\"{name}\": {value:.4}")).collect();
    println!("{{{}}}", fields.join(", "));
    Ok(())
}
