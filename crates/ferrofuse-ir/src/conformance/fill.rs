//! The seeded contents of parameters.

use std::sync::Arc;

use crate::interpret::Buffer;
use crate::{DType, Kind, Param, Scalar};

/// The byte that outputs hold before a run. It is a large number in every type, so it never passes for a result.
pub(super) const POISON: u8 = 0x7B;

/// SplitMix64: the same numbers on every machine.
#[derive(Clone, Debug)]
pub struct Rng(pub u64);

impl Rng {
    /// 64 random bits.
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ (mixed >> 31)
    }

    /// A number in `low..high`.
    pub fn uniform(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// The numbers `0..len` in a random order.
    pub fn shuffled(&mut self, len: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..len).collect();
        order.sort_by_cached_key(|_| self.bits());
        order
    }

    /// A float in `-1..1`, or any value of another type.
    pub fn scalar(&mut self, dtype: DType) -> Scalar {
        match Kind::of(dtype) {
            Kind::Bool => Scalar::from_bits(dtype, self.bits() & 1),
            Kind::Float => Scalar::from_f64(dtype, self.uniform(-1.0, 1.0)),
            Kind::Unsigned | Kind::Signed => Scalar::from_bits(dtype, self.bits()),
        }
    }
}

type Generator = dyn Fn(&Param, &mut Rng) -> Vec<Scalar> + Send + Sync;

/// What a parameter holds before a run.
#[derive(Clone)]
pub struct Fill(Arc<Generator>);

impl Fill {
    /// The elements that a function gives, repeated to fill the parameter. Where it gives none, poison.
    pub fn with(generate: impl Fn(&Param, &mut Rng) -> Vec<Scalar> + Send + Sync + 'static) -> Fill {
        Fill(Arc::new(generate))
    }

    /// A pattern that no kernel computes.
    pub fn poison() -> Fill {
        Fill::with(|_, _| Vec::new())
    }

    /// [`Rng::scalar`] for each element.
    pub fn random() -> Fill {
        Fill::with(|param, rng| (0..param.len).map(|_| rng.scalar(param.dtype)).collect())
    }

    /// A function of each position, converted to the parameter's type.
    pub fn each(value: impl Fn(usize, &mut Rng) -> f64 + Send + Sync + 'static) -> Fill {
        Fill::with(move |param, rng| (0..param.len).map(|at| Scalar::from_f64(param.dtype, value(at, rng))).collect())
    }

    /// Numbers in `low..high`.
    pub fn uniform(low: f64, high: f64) -> Fill {
        Fill::each(move |_, rng| rng.uniform(low, high))
    }

    /// These numbers, repeated.
    pub fn cycle(values: impl Into<Vec<f64>>) -> Fill {
        let values = values.into();
        Fill::each(move |at, _| values[at % values.len()])
    }

    pub(super) fn buffer(&self, param: &Param, seed: u64) -> Buffer {
        let mut buffer = Buffer::filled(param, POISON);
        let values = (self.0)(param, &mut Rng(seed));
        values.iter().cycle().take(param.len).enumerate().for_each(|(position, &value)| buffer.set(position, value));
        buffer
    }
}
