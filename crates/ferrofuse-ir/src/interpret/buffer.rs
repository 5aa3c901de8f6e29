//! The contents of a parameter, on the host.

use crate::{DType, Param, Scalar, Tensor};

/// Elements of one type, as the bytes that a device would hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Buffer {
    pub dtype: DType,
    pub bytes: Vec<u8>,
}

impl Buffer {
    pub fn filled(param: &Param, byte: u8) -> Buffer {
        Buffer { dtype: param.dtype, bytes: vec![byte; param.bytes()] }
    }

    pub fn get(&self, position: usize) -> Scalar {
        let size = self.dtype.size();
        let bytes = &self.bytes[position * size..][..size];
        Scalar::from_bits(self.dtype, bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte)))
    }

    pub fn set(&mut self, position: usize, value: Scalar) {
        let size = self.dtype.size();
        self.bytes[position * size..][..size].copy_from_slice(&value.bits().to_le_bytes()[..size]);
    }

    /// Rounds `values` into the buffer, from its start.
    pub fn set_floats(&mut self, values: &[f64]) {
        for (position, &value) in values.iter().enumerate() {
            self.set(position, Scalar::from_f64(self.dtype, value));
        }
    }
}

impl Tensor {
    /// The element at a point.
    pub(super) fn at(&self, buffers: &[Buffer], point: &[usize]) -> Scalar {
        buffers[self.param].get(self.position(point))
    }

    /// The floats along the last axis, at a point of the other axes.
    pub(super) fn vector(&self, buffers: &[Buffer], point: &[usize]) -> Vec<f64> {
        let (start, axis) = (self.position(point) as i64, point.len());
        let (size, stride) = (self.layout.shape[axis] as i64, self.layout.strides[axis]);
        (0..size).map(|step| buffers[self.param].get((start + step * stride) as usize).to_f64()).collect()
    }

    fn position(&self, point: &[usize]) -> usize {
        let steps = point.iter().zip(&self.layout.strides).map(|(&index, stride)| index as i64 * stride);
        steps.fold(self.layout.offset, |position, step| position + step) as usize
    }
}
