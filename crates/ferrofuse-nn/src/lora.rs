//! Low-rank adaptation: two small matrices that are trained in parallel with a frozen layer.

use ferrofuse::{Array, DType, ErrorKind, Result, Tree};

use crate::numbers::require;
use crate::{Init, Linear, Module};

/// Adds `scale · up · down` to the weight of a [`Linear`] without changing it. The factors have PEFT's names.
///
/// They may be `f32` in a layer of a half type, which keeps small updates. The products run in the input's type.
///
/// ```
/// # use ferrofuse::{Array, DType};
/// # use ferrofuse_nn::{Linear, Lora};
/// let (mut layer, x) = (Linear::zeros(4, 2, false, DType::F32), Array::ones(&[4], DType::F32));
/// layer.adapt(Lora::new(Array::ones(&[1, 4], DType::F32), Array::ones(&[2, 1], DType::F32), 0.5))?;
/// assert_eq!(layer.forward(&x).to_vec::<f32>()?, [2.0, 2.0]);
/// layer.merge_lora();
/// assert_eq!(layer.forward(&x).to_vec::<f32>()?, [2.0, 2.0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone, Debug, Module)]
pub struct Lora {
    #[module(name = "lora_A.weight")]
    pub(crate) down: Array,
    #[module(name = "lora_B.weight")]
    pub(crate) up: Array,
    #[module(setting)]
    scale: f64,
}

impl Lora {
    /// From the factors `down`, `[rank, inputs]`, and `up`, `[outputs, rank]`.
    pub fn new(down: Array, up: Array, scale: f64) -> Lora {
        Lora { down, up, scale }
    }

    /// `f32` factors to start training from: `down` is random and `up` is zero, so they change nothing yet.
    #[track_caller]
    pub fn random(key: &Array, inputs: usize, outputs: usize, rank: usize, scale: f64) -> Lora {
        let up = key.device().scope(|| Array::zeros(&[outputs, rank], DType::F32));
        Lora::new(Init::FanIn.sample(key, &[rank, inputs], DType::F32), up, scale)
    }

    /// The rank: the size that the two factors share.
    pub fn rank(&self) -> usize {
        self.down.dim(0)
    }

    /// What their product is multiplied by.
    pub fn scale(&self) -> f64 {
        self.scale
    }

    /// What is added to the layer's output.
    #[track_caller]
    pub(crate) fn forward(&self, x: &Array) -> Array {
        let narrow = x.matmul(&self.down.astype(x.dtype()).t());
        narrow.matmul(&(&self.up * self.scale).astype(x.dtype()).t())
    }
}

impl Linear {
    /// Attaches `lora` to the layer, in place of any that was there. It is an error if the shapes do not fit.
    pub fn adapt(&mut self, lora: Lora) -> Result<()> {
        lora.down.check().and(lora.up.check())?;
        let weight = self.shape();
        let down = lora.down.shape();
        let up = lora.up.shape();
        let fits =
            matches!((down, up), (&[rank, inputs], &[outputs, same]) if rank == same && weight == [outputs, inputs]);
        require(fits, ErrorKind::Shape, || format!("the factors {up:?} and {down:?} do not make a weight {weight:?}"))?;
        self.lora = Some(lora);
        Ok(())
    }

    /// Adds the layer's [`Lora`], if it has one, into its weight, which is rounded once and is dense afterwards.
    #[track_caller]
    pub fn merge_lora(&mut self) {
        let Some(lora) = self.lora.take() else { return };
        let lora = lora.map_arrays(|factor| factor.astype(DType::F32));
        let sum = self.weight.astype(DType::F32).dense() + lora.up.matmul(&lora.down) * lora.scale;
        self.weight = sum.astype(self.weight.dtype()).into();
    }
}
