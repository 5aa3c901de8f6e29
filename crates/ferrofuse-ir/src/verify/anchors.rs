//! The rules of the anchors other than maps and products.

use super::{Checked, Verifier, count, is_index, product_type, unit_last_stride};
use crate::{Attention, DType, DeltaRule, ReduceOp, Scan, Scatter, Sort, Tensor};

impl Verifier<'_> {
    pub(super) fn attention(&self, op: &Attention) -> Checked {
        let (dtype, [batch, heads, queries, key_size]) = self.ranked("q", &op.q)?;
        let (_, [pages, kv_heads, page_size, value_size]) = self.ranked("v", &op.v)?;
        let stored = if op.scales.is_some() { DType::I8 } else { dtype };
        self.shaped("k", &op.k, stored, &[pages, kv_heads, page_size, key_size])?;
        self.shaped("v", &op.v, stored, &[pages, kv_heads, page_size, value_size])?;
        for scales in op.scales.iter().flatten() {
            self.shaped("scales", scales, DType::F32, &[pages, kv_heads, page_size])?;
        }
        product_type(dtype)?;
        head_vectors([&op.q, &op.k, &op.v], Attention::MAX_HEAD_SIZE)?;
        ensure!(heads.is_multiple_of(kv_heads), "{kv_heads} key heads do not divide {heads} heads");
        ensure!(op.scale.dtype() == DType::F32, "the scale is not an f32");
        if let Some(table) = &op.page_table {
            let (_, [_, pages_per_sequence]) = self.ranked("page_table", table)?;
            self.shaped("page_table", table, DType::I32, &[batch, pages_per_sequence])?;
            count(&[pages_per_sequence, page_size])?;
        } else {
            ensure!(pages == batch, "{pages} pages for {batch} sequences need a page table");
        }
        if let Some(lengths) = &op.lengths {
            self.shaped("lengths", lengths, DType::I32, &[batch])?;
        }
        if let Some(mask) = &op.mask {
            let mask_type = if self.view("mask", mask)? == DType::Bool { DType::Bool } else { dtype };
            self.shaped("mask", mask, mask_type, &[batch, heads, queries, op.capacity()])?;
        }
        ensure!(op.tables.len() <= Attention::MAX_TABLES, "there are more than {} tables", Attention::MAX_TABLES);
        let mut table_types = Vec::new();
        for table in &op.tables {
            let (table_type, [.., entries]) = self.ranked::<4>("a table", table)?;
            self.shaped("a table", table, table_type, &[batch, heads, queries, entries])?;
            table_types.push(table_type);
        }
        if let Some(body) = &op.score {
            self.score_body(body, &table_types).map_err(|error| error.within("the score body"))?;
        }
        if let Some(sinks) = &op.sinks {
            let sink_type = if self.view("sinks", sinks)? == DType::F32 { DType::F32 } else { dtype };
            self.shaped("sinks", sinks, sink_type, &[batch, heads, queries])?;
        }
        if let Some(log_sum_exp) = op.log_sum_exp {
            ensure!(log_sum_exp != op.out, "the log-sum-exp is also the output");
            self.output("log_sum_exp", log_sum_exp, DType::F32, &[batch, queries, heads])?;
        }
        self.output("out", op.out, dtype, &[batch, queries, heads, value_size])
    }

    pub(super) fn delta_rule(&self, op: &DeltaRule) -> Checked {
        let (dtype, [batch, tokens, key_heads, key_size]) = self.ranked("q", &op.q)?;
        let (_, [_, _, heads, value_size]) = self.ranked("v", &op.v)?;
        self.shaped("k", &op.k, dtype, &op.q.layout.shape)?;
        self.shaped("v", &op.v, dtype, &[batch, tokens, heads, value_size])?;
        product_type(dtype)?;
        head_vectors([&op.q, &op.k, &op.v], DeltaRule::MAX_HEAD_SIZE)?;
        ensure!(heads.is_multiple_of(key_heads), "{key_heads} key heads do not divide {heads} value heads");
        self.shaped("g", &op.g, DType::F32, &[batch, tokens, heads])?;
        self.shaped("beta", &op.beta, DType::F32, &[batch, tokens, heads])?;
        ensure!(op.state != op.out, "the state is also the output");
        if let Some(slots) = &op.slots {
            self.shaped("slots", slots, DType::I32, &[batch])?;
        } else {
            ensure!(op.states == batch, "{} states for {batch} sequences need slots", op.states);
        }
        self.output("state", op.state, DType::F32, &[op.states, heads, key_size, value_size])?;
        self.output("out", op.out, dtype, &op.v.layout.shape)
    }

    pub(super) fn scan(&self, op: &Scan) -> Checked {
        let (dtype, shape) = self.ranked::<3>("input", &op.input)?;
        combines(op.op, dtype, false)?;
        self.output("out", op.out, dtype, &shape)
    }

    pub(super) fn sort(&self, op: &Sort) -> Checked {
        let (_, [rows, length]) = self.ranked("input", &op.input)?;
        ensure!(i32::try_from(length).is_ok(), "the positions of {length} elements do not fit in i32");
        self.output("order", op.order, DType::I32, &[rows, length])
    }

    pub(super) fn scatter(&self, op: &Scatter) -> Checked {
        let (dtype, [outer, count, inner]) = self.ranked("updates", &op.updates)?;
        let index_type = self.view("indices", &op.indices)?;
        ensure!(is_index(index_type), "the indices are {index_type} instead of i32 or i64");
        self.shaped("indices", &op.indices, index_type, &[outer, count, inner])?;
        if let Some(combine) = op.combine {
            combines(combine, dtype, matches!(combine, ReduceOp::Min | ReduceOp::Max))?;
        }
        self.output("target", op.target, dtype, &[outer, op.extent, inner])
    }
}

fn head_vectors(qkv: [&Tensor; 3], max_size: usize) -> Checked {
    for (name, tensor) in ["q", "k", "v"].into_iter().zip(qkv) {
        let [_, _, _, size] = tensor.dims();
        ensure!(size <= max_size, "the head size of {name} is {size}, above {max_size}");
        unit_last_stride(name, tensor)?;
    }
    Ok(())
}

fn combines(op: ReduceOp, dtype: DType, half_allowed: bool) -> Checked {
    ensure!(op.binary().accepts(dtype) && (half_allowed || !dtype.is_half()), "{op:?} cannot combine {dtype}");
    Ok(())
}
