//! Attention over plain and paged keys.

use super::{PRODUCT_TYPES, ScoreMod};
use crate::conformance::{Builder, Case, Fill, Rng};
use crate::{Anchor, Attention, Capabilities, DType, Layout, Scalar, Tensor};

/// A mask that is shared by the heads. It hides a third of the keys, and all of them from the second query.
#[derive(Clone, Copy, Debug)]
pub enum Mask {
    /// Of bools.
    Bool,
    /// Added to the scores.
    Additive,
}

/// An [`Attention`] with random operands.
#[derive(Clone, Debug)]
pub struct AttentionShape {
    /// The operands' type.
    pub dtype: DType,
    /// The sequences.
    pub batch: usize,
    /// The query heads and the KV heads.
    pub heads: [usize; 2],
    /// The queries of each sequence.
    pub queries: usize,
    /// The most keys of a sequence: a multiple of the page size.
    pub capacity: usize,
    /// The key size and the value size.
    pub sizes: [usize; 2],
    /// The size of the pages, if there is a page table. They are shuffled, and unused entries are out of range.
    pub page_size: Option<usize>,
    /// The length of each sequence, or none. The keys and values beyond it are NaN.
    pub lengths: Vec<i32>,
    /// The mask.
    pub mask: Option<Mask>,
    /// Whether it is causal.
    pub causal: bool,
    /// The sliding window.
    pub window: Option<usize>,
    /// With `Some(offset)`, the heads of a token lie together in `q`, `k` and `v`, which start at that offset.
    pub token_major: Option<usize>,
    /// The score body.
    pub score: Option<ScoreMod>,
    /// Whether there are sinks, which are `F32` if there is a score body. Every seventh is minus infinity.
    pub sinks: bool,
    /// Whether the log-sum-exp is a result too.
    pub log_sum_exp: bool,
    /// Whether keys and values are `I8`, with scales.
    pub quantized: bool,
    /// Whether each value is the start of its key.
    pub keys_as_values: bool,
}

/// Decoding and prefill, with each feature of attention.
pub fn attention(_: &Capabilities) -> Vec<Case> {
    let mut shapes = Vec::new();
    for dtype in PRODUCT_TYPES {
        shapes.extend(features(dtype));
    }
    let variants = [1, 35].into_iter().flat_map(variants).zip(PRODUCT_TYPES.into_iter().cycle());
    shapes.extend(variants.map(|(shape, dtype)| AttentionShape { dtype, ..shape }));
    for sizes in [[16, 16], [32, 32], [80, 80], [96, 96], [128, 128], [256, 256], [7, 7], [33, 20], [192, 128]] {
        for (dtype, queries) in [(DType::BF16, 1), (DType::BF16, 70), (DType::F32, 5)] {
            shapes.push(AttentionShape { sizes, ..AttentionShape::paged(dtype, queries, 64, &[100]) });
        }
    }
    shapes.iter().map(AttentionShape::case).collect()
}

fn features(dtype: DType) -> Vec<AttentionShape> {
    let plain = |queries, keys| AttentionShape::plain(dtype, queries, keys);
    let paged = |queries, page_size, lengths: &[i32]| AttentionShape::paged(dtype, queries, page_size, lengths);
    vec![
        plain(1, 1),
        AttentionShape { batch: 2, heads: [3, 3], causal: false, ..plain(37, 75) },
        AttentionShape { heads: [2, 1], token_major: Some(0), ..plain(300, 300) },
        AttentionShape { batch: 2, token_major: Some(3), ..plain(20, 45) },
        plain(70, 23),
        AttentionShape { batch: 3, lengths: vec![-4, 33, 1000], ..plain(3, 80) },
        AttentionShape { window: Some(40), ..plain(150, 170) },
        AttentionShape { window: Some(9), causal: false, ..plain(30, 50) },
        AttentionShape { batch: 2, mask: Some(Mask::Bool), causal: false, ..plain(19, 70) },
        AttentionShape { mask: Some(Mask::Additive), ..plain(66, 90) },
        AttentionShape { mask: Some(Mask::Bool), ..paged(1, 16, &[50, 7]) },
        AttentionShape { heads: [9, 3], ..paged(1, 16, &[1, 16, 17, 0, 130]) },
        AttentionShape { heads: [8, 1], sizes: [128, 128], ..paged(1, 64, &[3001, 64]) },
        AttentionShape { window: Some(100), ..paged(1, 64, &[700, 30]) },
        AttentionShape { heads: [7, 1], ..paged(4, 64, &[260, 2]) },
        AttentionShape { token_major: Some(8), ..paged(40, 16, &[97, 40, 11]) },
        AttentionShape { heads: [2, 1], sizes: [128, 128], ..paged(140, 64, &[333]) },
    ]
}

/// Score bodies, sinks, the log-sum-exp, 8-bit caches and wide heads.
fn variants(queries: usize) -> Vec<AttentionShape> {
    let length = if queries == 1 { 700 } else { 110 };
    let long = AttentionShape::paged(DType::F32, queries, 32, &[length, 0]);
    let short = AttentionShape::paged(DType::F32, queries, 16, &[length / 2]);
    let latent = AttentionShape { heads: [3, 1], sizes: [576, 512], keys_as_values: true, ..short.clone() };
    vec![
        AttentionShape { score: Some(ScoreMod::SoftCap), log_sum_exp: true, ..long.clone() },
        AttentionShape { score: Some(ScoreMod::ByDistance(20)), sinks: true, window: Some(45), ..short.clone() },
        AttentionShape { score: Some(ScoreMod::Mixed), mask: Some(Mask::Additive), causal: false, ..short.clone() },
        AttentionShape { sinks: true, log_sum_exp: true, quantized: true, ..long },
        AttentionShape { sizes: [20, 13], quantized: true, ..short.clone() },
        AttentionShape { heads: [2, 1], sizes: [512, 512], sinks: true, log_sum_exp: true, ..short },
        AttentionShape { quantized: queries > 1, ..latent },
    ]
}

impl AttentionShape {
    /// Causal attention of one sequence, with four query heads and two KV heads of size 64.
    pub fn plain(dtype: DType, queries: usize, keys: usize) -> AttentionShape {
        AttentionShape {
            dtype,
            batch: 1,
            heads: [4, 2],
            queries,
            capacity: keys,
            sizes: [64, 64],
            page_size: None,
            lengths: Vec::new(),
            mask: None,
            causal: true,
            window: None,
            token_major: None,
            score: None,
            sinks: false,
            log_sum_exp: false,
            quantized: false,
            keys_as_values: false,
        }
    }

    /// The same over pages, for sequences of these lengths.
    pub fn paged(dtype: DType, queries: usize, page_size: usize, lengths: &[i32]) -> AttentionShape {
        let longest = lengths.iter().fold(1, |longest, &length| longest.max(length)) as usize;
        let plain = AttentionShape::plain(dtype, queries, longest.next_multiple_of(page_size) + page_size);
        AttentionShape { batch: lengths.len(), page_size: Some(page_size), lengths: lengths.into(), ..plain }
    }

    /// The case of this shape.
    pub fn case(&self) -> Case {
        let &AttentionShape { dtype, batch, heads: [heads, _], queries, sizes: [key_size, value_size], .. } = self;
        let b = Builder::default();
        let (table, used_slots) = self.pages();
        let lengths: Vec<f64> = self.lengths.iter().map(|&length| length.into()).collect();
        let q = b.tensor(dtype, self.layout([batch, heads, queries, key_size]), Fill::uniform(-3.0, 3.0));
        let keys = self.stored(&b, key_size, &used_slots);
        let mut values = if self.keys_as_values { keys.clone() } else { self.stored(&b, value_size, &used_slots) };
        values.0.layout.shape[3] = value_size;
        let (score, tables) =
            self.score.map(|kind| kind.build(&b, dtype, [batch, heads, queries, self.capacity])).unzip();
        let sink_type = if self.score.is_some() { DType::F32 } else { dtype };
        let sinks = Fill::each(|at, rng| if at % 7 == 3 { f64::NEG_INFINITY } else { rng.uniform(-2.0, 8.0) });
        let op = Attention {
            q,
            k: keys.0,
            v: values.0,
            scales: keys.1.zip(values.1).map(<[Tensor; 2]>::from),
            page_table: self.page_size.map(|_| b.dense(DType::I32, &[batch, table.len() / batch], Fill::cycle(table))),
            lengths: (!lengths.is_empty()).then(|| b.dense(DType::I32, &[batch], Fill::cycle(lengths))),
            mask: self.mask.map(|mask| self.mask_tensor(&b, mask)),
            score,
            tables: tables.unwrap_or_default(),
            sinks: self.sinks.then(|| b.dense(sink_type, &[batch, heads, queries], sinks)),
            causal: self.causal,
            window: self.window,
            scale: Scalar::from_f64(DType::F32, 1.0 / (key_size as f64).sqrt()),
            out: b.output(dtype, batch * queries * heads * value_size),
            log_sum_exp: self.log_sum_exp.then(|| b.output(DType::F32, batch * queries * heads)),
        };
        b.finish(format!("{self:?}"), Anchor::Attention(Box::new(op)))
    }

    fn slots(&self) -> usize {
        self.page_size.unwrap_or(self.capacity)
    }

    /// The page table, and how many slots of each page are in use.
    fn pages(&self) -> (Vec<f64>, Vec<usize>) {
        let (slots, each) = (self.slots(), self.capacity / self.slots());
        let pages = self.batch * each;
        let order = if self.page_size.is_some() { Rng(7).shuffled(pages) } else { (0..pages).collect() };
        let (mut table, mut used) = (Vec::new(), vec![0; pages]);
        for (entry, page) in order.into_iter().enumerate() {
            let length = self.lengths.get(entry / each).map_or(self.capacity, |&length| length.max(0) as usize);
            used[page] = length.saturating_sub(entry % each * slots).min(slots);
            table.push(if used[page] > 0 { page as f64 } else { [-1.0, 1e9][entry % 2] });
        }
        (table, used)
    }

    fn layout(&self, [outer, heads, tokens, size]: [usize; 4]) -> Layout {
        match self.token_major {
            None => Layout::contiguous(&[outer, heads, tokens, size]),
            Some(offset) => Layout {
                offset: offset as i64,
                ..Layout::contiguous(&[outer, tokens, heads, size]).select([0, 2, 1, 3])
            },
        }
    }

    /// Keys or values, and their scales if they are quantised.
    fn stored(&self, b: &Builder, size: usize, used_slots: &[usize]) -> (Tensor, Option<Tensor>) {
        if !self.quantized {
            return (self.cache(b, self.dtype, size, used_slots, [-1.0, 1.0]), None);
        }
        let scales = self.cache(b, DType::F32, 1, used_slots, [0.002, 0.01]);
        let scales = Tensor { layout: scales.layout.select(0..3), ..scales };
        (self.cache(b, DType::I8, size, used_slots, [-129.0, 128.0]), Some(scales))
    }

    fn cache(&self, b: &Builder, dtype: DType, size: usize, used_slots: &[usize], [low, high]: [f64; 2]) -> Tensor {
        let (slots, used_slots) = (self.slots(), used_slots.to_vec());
        let layout = self.layout([used_slots.len(), self.heads[1], slots, size]);
        let (offset, [page_step, slot_step]) =
            (layout.offset as usize, [0, 2].map(|axis| layout.strides[axis] as usize));
        let fill = Fill::each(move |position, rng| match position.checked_sub(offset) {
            Some(at) if at / slot_step % slots < used_slots[at / page_step] => rng.uniform(low, high),
            _ => f64::NAN,
        });
        b.tensor(dtype, layout, fill)
    }

    fn mask_tensor(&self, b: &Builder, mask: Mask) -> Tensor {
        let &AttentionShape { batch, heads: [heads, _], queries, capacity, .. } = self;
        let strides = [(queries * capacity) as i64, 0, capacity as i64, 1];
        let fill = Fill::each(move |at, rng| {
            let seen = at / capacity % queries != 1 && rng.uniform(0.0, 3.0) > 1.0;
            match mask {
                Mask::Bool => f64::from(seen),
                Mask::Additive if seen => rng.uniform(-2.0, 2.0),
                Mask::Additive => f64::NEG_INFINITY,
            }
        });
        let dtype = if matches!(mask, Mask::Bool) { DType::Bool } else { self.dtype };
        b.tensor(dtype, Layout::strided(&[batch, heads, queries, capacity], &strides, 0), fill)
    }
}
