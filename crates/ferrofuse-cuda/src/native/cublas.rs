//! Large matrix products through cuBLASLt.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::path::Path;
use std::ptr::{from_ref, null_mut};

use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{self, cublasComputeType_t, cublasLtReductionScheme_t, cudaDataType_t};
use cudarc::driver::sys::CUstream;
use ferrofuse_ir::{BackendError, DType, Result};

use super::bindings::{Object, Status, functions, invoke};
use super::driver::Address;
use super::search;
use crate::plan::{Gemm, Operand};

/// The scratch memory that cuBLASLt may use: what NVIDIA recommends for Hopper.
pub const WORKSPACE_BYTES: usize = 32 << 20;

functions!(Api {
    cublasLtCreate,
    cublasLtMatmulDescCreate,
    cublasLtMatmulDescSetAttribute,
    cublasLtMatmulDescDestroy,
    cublasLtMatrixLayoutCreate,
    cublasLtMatrixLayoutSetAttribute,
    cublasLtMatrixLayoutDestroy,
    cublasLtMatmulPreferenceCreate,
    cublasLtMatmulPreferenceSetAttribute,
    cublasLtMatmulPreferenceDestroy,
    cublasLtMatmulAlgoGetHeuristic,
    cublasLtMatmul,
});

/// The loaded library, for one card.
pub struct Cublas {
    api: &'static Api,
    handle: Object<sys::cublasLtHandle_t>,
}

/// A product whose algorithm is chosen.
pub struct Product {
    operation: Operation,
    /// Of the two factors and the result.
    layouts: [Layout; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

/// Declares an owner for one of the library's descriptors.
macro_rules! descriptor {
    ($name:ident($pointer:ident), $attribute:ident, $set:ident, $destroy:ident) => {
        struct $name {
            api: &'static Api,
            object: Object<sys::$pointer>,
        }

        impl $name {
            fn new(api: &'static Api, create: impl FnOnce(*mut sys::$pointer) -> Status) -> Result<$name> {
                let mut object = null_mut();
                check(create(&mut object)).map(|()| $name { api, object: Object(object) })
            }

            fn set<T>(&self, attribute: sys::$attribute, value: T) -> Result<()> {
                let pointer = from_ref(&value).cast();
                // SAFETY: the pointer and the size describe `value`; the library checks the size against the attribute.
                check(unsafe { invoke!(self.api, $set(self.object.0, attribute, pointer, size_of::<T>())) })
            }
        }

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: the object is alive, and queued work does not refer to it.
                unsafe { invoke!(self.api, $destroy(self.object.0)) };
            }
        }
    };
}

descriptor!(
    Operation(cublasLtMatmulDesc_t),
    cublasLtMatmulDescAttributes_t,
    cublasLtMatmulDescSetAttribute,
    cublasLtMatmulDescDestroy
);
descriptor!(
    Layout(cublasLtMatrixLayout_t),
    cublasLtMatrixLayoutAttribute_t,
    cublasLtMatrixLayoutSetAttribute,
    cublasLtMatrixLayoutDestroy
);
descriptor!(
    Preference(cublasLtMatmulPreference_t),
    cublasLtMatmulPreferenceAttributes_t,
    cublasLtMatmulPreferenceSetAttribute,
    cublasLtMatmulPreferenceDestroy
);

impl Cublas {
    /// Loads the library for the card whose context is current.
    pub fn load(path: &Path) -> Result<Cublas, String> {
        let (api, mut handle) = (Api::load(search::open(path)?)?, null_mut());
        // SAFETY: the pointer is to a live object.
        check(unsafe { invoke!(api, cublasLtCreate(&mut handle)) }).map_err(|error| error.to_string())?;
        Ok(Cublas { api: Box::leak(Box::new(api)), handle: Object(handle) })
    }

    /// Chooses an algorithm by the library's heuristics, never by timing. There may be none.
    pub fn prepare(&self, gemm: &Gemm) -> Result<Option<Product>> {
        let (api, [a, b, c]) = (self.api, &gemm.operands);
        let (compute, scale) = (cublasComputeType_t::CUBLAS_COMPUTE_32F, data_type(DType::F32));
        // SAFETY: the pointer is to a live object.
        let create = |out| unsafe { invoke!(api, cublasLtMatmulDescCreate(out, compute, scale)) };
        let operation = Operation::new(api, create)?;
        operation.set(CUBLASLT_MATMUL_DESC_TRANSA, c_int::from(a.transposed))?;
        operation.set(CUBLASLT_MATMUL_DESC_TRANSB, c_int::from(b.transposed))?;

        // SAFETY: as above.
        let preference = Preference::new(api, |out| unsafe { invoke!(api, cublasLtMatmulPreferenceCreate(out)) })?;
        preference.set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
        // The only split-K reduction scheme that is allowed adds the parts in a fixed order and in `f32`.
        let reduction = cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        preference.set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction)?;
        preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a.alignment(gemm.dtype))?;
        preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b.alignment(gemm.dtype))?;
        preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c.alignment(gemm.dtype))?;
        preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, c.alignment(gemm.dtype))?;

        let layouts = [self.layout(gemm, a)?, self.layout(gemm, b)?, self.layout(gemm, c)?];
        let [a, b, c] = layouts.each_ref().map(|layout| layout.object.0);
        let (handle, described, preferred) = (self.handle.0, operation.object.0, preference.object.0);
        let (mut result, mut found) = (MaybeUninit::<sys::cublasLtMatmulHeuristicResult_t>::zeroed(), 0);
        let out = result.as_mut_ptr();
        // SAFETY: the descriptors are alive, and there is room for the one result that is asked for.
        let (status, algorithm) = unsafe {
            let status = invoke!(
                api,
                cublasLtMatmulAlgoGetHeuristic(handle, described, a, b, c, c, preferred, 1, out, &mut found)
            );
            (status, (*out).algo)
        };
        Ok((status == 0 && found > 0).then_some(Product { operation, layouts, algorithm }))
    }

    fn layout(&self, gemm: &Gemm, operand: &Operand) -> Result<Layout> {
        let (api, dtype, [rows, columns]) = (self.api, data_type(gemm.dtype), operand.stored.map(|size| size as u64));
        // SAFETY: the pointer is to a live object.
        let create =
            |out| unsafe { invoke!(api, cublasLtMatrixLayoutCreate(out, dtype, rows, columns, operand.pitch)) };
        let layout = Layout::new(api, create)?;
        layout.set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, gemm.batch as c_int)?;
        layout.set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, operand.batch_stride)?;
        Ok(layout)
    }

    /// Queues a product.
    ///
    /// # Safety
    /// The addresses hold the operands that it was prepared for, and `workspace` has [`WORKSPACE_BYTES`].
    pub unsafe fn run(&self, product: &Product, at: [Address; 3], workspace: Address, stream: CUstream) -> Result<()> {
        let [a_layout, b_layout, c_layout] = product.layouts.each_ref().map(|layout| layout.object.0);
        let [a, b, c] = at.map(|address| address as *mut c_void);
        let (alpha, beta) = (1f32, 0f32);
        // SAFETY: the descriptors are alive, and the caller vouches for the memory.
        check(unsafe {
            invoke!(
                self.api,
                cublasLtMatmul(
                    self.handle.0,
                    product.operation.object.0,
                    from_ref(&alpha).cast(),
                    a,
                    a_layout,
                    b,
                    b_layout,
                    from_ref(&beta).cast(),
                    c,
                    c_layout,
                    c,
                    c_layout,
                    &product.algorithm,
                    workspace as *mut c_void,
                    WORKSPACE_BYTES,
                    stream.cast(),
                )
            )
        })
    }
}

fn data_type(dtype: DType) -> cudaDataType_t {
    match dtype {
        DType::F16 => cudaDataType_t::CUDA_R_16F,
        DType::BF16 => cudaDataType_t::CUDA_R_16BF,
        _ => cudaDataType_t::CUDA_R_32F,
    }
}

fn check(status: Status) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(BackendError::Failed(format!("cuBLASLt failed with status {status}"))) }
}
