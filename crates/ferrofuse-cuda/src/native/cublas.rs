//! Large matrix products through cuBLASLt.

use std::ffi::{c_int, c_void};
use std::path::Path;

use ferrofuse_ir::{BackendError, DType, Result};

use super::driver::Address;
use super::{Object, Status, search};
use crate::plan::{Gemm, Operand};

/// The scratch memory that cuBLASLt may use: what NVIDIA recommends for Hopper.
pub const WORKSPACE_BYTES: usize = 32 << 20;

const COMPUTE_F32: c_int = 68;
const TRANSPOSE: [c_int; 2] = [3, 4];
const BATCH_COUNT: c_int = 5;
const BATCH_STRIDE: c_int = 6;
const MAX_WORKSPACE: c_int = 1;
const REDUCTION_SCHEMES: c_int = 3;
/// Of the ways to split a sum, the one that adds the parts in a fixed order and in `f32`.
const REDUCE_IN_COMPUTE_TYPE: u32 = 2;
const ALIGNMENT: [c_int; 4] = [5, 6, 7, 8];

/// `cublasLtMatmulHeuristicResult_t`, which starts with the algorithm.
#[derive(Default)]
#[repr(C)]
pub struct Heuristic([u64; 12]);

type Setter = unsafe extern "C" fn(Object, c_int, *const c_void, usize) -> Status;
type Destructor = unsafe extern "C" fn(Object) -> Status;

functions!(Api {
    create = "cublasLtCreate"(*mut Object);
    create_operation = "cublasLtMatmulDescCreate"(*mut Object, c_int, c_int);
    set_operation = "cublasLtMatmulDescSetAttribute"(Object, c_int, *const c_void, usize);
    destroy_operation = "cublasLtMatmulDescDestroy"(Object);
    create_layout = "cublasLtMatrixLayoutCreate"(*mut Object, c_int, u64, u64, i64);
    set_layout = "cublasLtMatrixLayoutSetAttribute"(Object, c_int, *const c_void, usize);
    destroy_layout = "cublasLtMatrixLayoutDestroy"(Object);
    create_preference = "cublasLtMatmulPreferenceCreate"(*mut Object);
    set_preference = "cublasLtMatmulPreferenceSetAttribute"(Object, c_int, *const c_void, usize);
    destroy_preference = "cublasLtMatmulPreferenceDestroy"(Object);
    heuristic = "cublasLtMatmulAlgoGetHeuristic"(
        Object, Object, Object, Object, Object, Object, Object, c_int, *mut Heuristic, *mut c_int
    );
    multiply = "cublasLtMatmul"(
        Object, Object, *const f32, Address, Object, Address, Object, *const f32, Address, Object, Address, Object,
        *const Heuristic, Address, usize, Object
    );
});

/// The loaded library, for one card.
pub struct Cublas {
    api: Api,
    handle: Object,
}

/// A product whose algorithm is chosen.
pub struct Product {
    operation: Descriptor,
    /// Of the two factors and the result.
    layouts: [Descriptor; 3],
    algorithm: Heuristic,
}

struct Descriptor {
    object: Object,
    setter: Setter,
    destructor: Destructor,
}

impl Cublas {
    /// Loads the library for the card whose context is current.
    pub fn load(path: &Path) -> Result<Cublas, String> {
        let (api, mut handle) = (Api::load(search::open(path)?)?, Object::NULL);
        // SAFETY: the pointer is to a live object.
        check(unsafe { (api.create)(&mut handle) }).map_err(|error| error.to_string())?;
        Ok(Cublas { api, handle })
    }

    /// Chooses an algorithm by the library's heuristics, never by timing. There may be none.
    pub fn prepare(&self, gemm: &Gemm) -> Result<Option<Product>> {
        let api = &self.api;
        // SAFETY: the pointer is to a live object.
        let create = |object| unsafe { (api.create_operation)(object, COMPUTE_F32, data_type(DType::F32)) };
        let operation = Descriptor::new(create, api.set_operation, api.destroy_operation)?;
        // SAFETY: as above.
        let create = |object| unsafe { (api.create_preference)(object) };
        let preference = Descriptor::new(create, api.set_preference, api.destroy_preference)?;
        preference.set(MAX_WORKSPACE, WORKSPACE_BYTES as u64)?;
        preference.set(REDUCTION_SCHEMES, REDUCE_IN_COMPUTE_TYPE)?;

        let [a, b, c] = &gemm.operands;
        for (attribute, operand) in TRANSPOSE.into_iter().zip([a, b]) {
            operation.set(attribute, c_int::from(operand.transposed))?;
        }
        for (attribute, operand) in ALIGNMENT.into_iter().zip([a, b, c, c]) {
            preference.set(attribute, operand.alignment(gemm.dtype))?;
        }
        let layouts = [self.layout(gemm, a)?, self.layout(gemm, b)?, self.layout(gemm, c)?];
        let [a, b, c] = layouts.each_ref().map(|layout| layout.object);
        let (mut algorithm, mut found) = (Heuristic::default(), 0);
        // SAFETY: the descriptors are alive, and there is room for the one result that is asked for.
        let status = unsafe {
            (api.heuristic)(self.handle, operation.object, a, b, c, c, preference.object, 1, &mut algorithm, &mut found)
        };
        Ok((status == 0 && found > 0).then_some(Product { operation, layouts, algorithm }))
    }

    fn layout(&self, gemm: &Gemm, operand: &Operand) -> Result<Descriptor> {
        let (api, [rows, columns]) = (&self.api, operand.stored.map(|size| size as u64));
        // SAFETY: the pointer is to a live object.
        let create =
            |object| unsafe { (api.create_layout)(object, data_type(gemm.dtype), rows, columns, operand.pitch) };
        let layout = Descriptor::new(create, api.set_layout, api.destroy_layout)?;
        layout.set(BATCH_COUNT, gemm.batch as c_int)?;
        layout.set(BATCH_STRIDE, operand.batch_stride)?;
        Ok(layout)
    }

    /// Queues a product.
    ///
    /// # Safety
    /// The addresses hold the operands that it was prepared for, and `workspace` has [`WORKSPACE_BYTES`].
    pub unsafe fn run(&self, product: &Product, at: [Address; 3], workspace: Address, stream: Object) -> Result<()> {
        let [a, b, c] = product.layouts.each_ref().map(|layout| layout.object);
        // SAFETY: the descriptors are alive, and the caller vouches for the memory.
        check(unsafe {
            (self.api.multiply)(
                self.handle,
                product.operation.object,
                &1.0,
                at[0],
                a,
                at[1],
                b,
                &0.0,
                at[2],
                c,
                at[2],
                c,
                &product.algorithm,
                workspace,
                WORKSPACE_BYTES,
                stream,
            )
        })
    }
}

impl Descriptor {
    fn new(create: impl FnOnce(*mut Object) -> Status, setter: Setter, destructor: Destructor) -> Result<Descriptor> {
        let mut object = Object::NULL;
        check(create(&mut object)).map(|()| Descriptor { object, setter, destructor })
    }

    fn set<T>(&self, attribute: c_int, value: T) -> Result<()> {
        // SAFETY: the pointer and the size describe `value`; the library checks the size against the attribute.
        check(unsafe { (self.setter)(self.object, attribute, (&raw const value).cast(), size_of::<T>()) })
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the object is alive, and queued work does not refer to it.
        unsafe { (self.destructor)(self.object) };
    }
}

fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::F16 => 2,
        DType::BF16 => 14,
        _ => 0,
    }
}

fn check(status: Status) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(BackendError::Failed(format!("cuBLASLt failed with status {status}"))) }
}
