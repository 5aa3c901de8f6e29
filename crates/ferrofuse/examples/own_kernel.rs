//! A fused op of your own with its gradient: each row of `x`, gated by `silu(gate)`, scaled to length 1.
//!
//! The same two kernels run on every device: try it with `FERROFUSE_DEVICE=cpu`, `cuda` or `wgpu`.

use ferrofuse::{Array, DType, Device, Result, custom_vjp, eval, grad, kernel, random};

type Pair = (Array, Array);

fn forward((x, gate): &Pair) -> Array {
    let [unit] = kernel::run(x.shape(), |point| {
        let (x, gate) = (point.load(x), point.load(gate));
        let gated = x * gate * gate.sigmoid();
        [gated * (gated * gated).row_sum().rsqrt()]
    });
    unit
}

fn backward((x, gate): &Pair, cotangent: &Array, unit: &Array) -> Pair {
    let [dx, dgate] = kernel::run(x.shape(), |point| {
        let [x, gate, cotangent, unit] = [x, gate, cotangent, unit].map(|array| point.load(array));
        let open = gate.sigmoid();
        let gated = x * gate * open;
        let dgated = (cotangent - unit * (cotangent * unit).row_sum()) * (gated * gated).row_sum().rsqrt();
        [dgated * gate * open, dgated * x * open * (1.0 + gate * (1.0 - open))]
    });
    (dx, dgate)
}

/// The same function in ops, to compare with.
fn in_ops((x, gate): &Pair) -> Array {
    let gated = x * gate * gate.sigmoid();
    &gated * gated.square().sum_keepdims(-1).rsqrt()
}

fn main() -> Result<()> {
    let device = Device::current();
    let [x, gate, weights] = random::split(&random::key(0)).map(|key| random::normal(&key, &[64, 512], DType::F32));
    let input = (x, gate);
    eval(&(&input, &weights))?;

    let fused = custom_vjp(forward, backward);
    let before = device.counters().launches;
    eval(&fused(&input))?;
    println!("kernels launched on {device}: {}", device.counters().launches - before);

    let own = grad(|input: &Pair| (fused(input) * &weights).sum(..))(&input);
    let derived = grad(|input: &Pair| (in_ops(input) * &weights).sum(..))(&input);
    let gap = (own.0 - derived.0).abs().maximum((own.1 - derived.1).abs()).max(..);
    println!("largest difference from the derived gradient: {:e}", gap.item::<f32>()?);
    Ok(())
}
