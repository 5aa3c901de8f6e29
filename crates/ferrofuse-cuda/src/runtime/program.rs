//! A plan joined to its machine code, and how one run of it is queued.

use std::collections::BTreeSet;
use std::ffi::{CString, c_int, c_void};
use std::ptr::{from_ref, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUtensorMapDataType, CUtensorMapSwizzle};
use ferrofuse_ir::{BackendError, Binding, Handle, Kernel, Launch, Param, ParamId, Program, Result};

use super::Card;
use super::communicator::Transfer;
use super::compiler::Module;
use super::context::Allocation;
use crate::kernels;
use crate::native::bindings::Object;
use crate::native::cublas::Product;
use crate::native::driver::{Address, Driver, call};
use crate::plan::{Arg, Dispatch, LaunchPlan, Place, Step, TensorMap};

/// A plan whose cuBLASLt calls have their algorithms.
pub struct Prepared {
    plan: LaunchPlan,
    products: Vec<Product>,
    params: Vec<Param>,
    written: Vec<ParamId>,
}

/// What a [`Program`] of this back end holds.
pub struct Linked {
    steps: Vec<LinkedStep>,
    params: Vec<Param>,
    written: Vec<ParamId>,
}

enum LinkedStep {
    Dispatch { dispatch: Dispatch, function: Object<sys::CUfunction>, _module: Arc<Module> },
    Gemm { product: Product, places: [Place; 3] },
    Transfer(Transfer),
}

/// A stream, and the memory that its launches share.
pub struct LaunchContext {
    pub stream: sys::CUstream,
    pub counters: Address,
    /// Set if any of the launches has a cuBLASLt call.
    pub cublas_workspace: Address,
    /// In a recording, the starts and ends of all memory that its launches write.
    pub written: Option<BTreeSet<[Address; 2]>>,
}

/// The address of each [`Place`] in one run.
struct Addresses<'a> {
    params: Vec<Address>,
    ends: Vec<Address>,
    written: Option<&'a BTreeSet<[Address; 2]>>,
    is_on_host: Vec<bool>,
    workspace: Address,
    counters: Address,
}

/// An argument as the driver takes it.
enum Encoded {
    Word(u64),
    Words(Vec<u64>),
    Map(Box<EncodedMap>),
}

/// A tensor map, with the alignment that CUDA 13 asks for.
#[repr(C, align(128))]
struct EncodedMap(sys::CUtensorMap);

impl Prepared {
    pub fn new(card: &Card, kernel: &Kernel) -> Result<Prepared> {
        let params = kernel.bound_params().to_vec();
        let written = kernel.anchor.writes().into_iter().filter(|&param| param < params.len()).collect();
        let plan = kernels::plan(kernel, &card.target)?;
        let gemms = plan.steps.iter().filter_map(|step| match step {
            Step::Gemm(gemm) => Some(card.cublas().and_then(|cublas| cublas.prepare(gemm))),
            Step::Dispatch(_) => None,
        });
        Ok(match gemms.collect::<Result<_>>()? {
            Some(products) => Prepared { plan, products, params, written },
            None => Prepared {
                plan: kernels::plan_without_cublas(kernel, &card.target)?,
                products: Vec::new(),
                params,
                written,
            },
        })
    }

    pub fn sources(&self) -> impl Iterator<Item = &str> {
        self.plan.sources()
    }

    /// The program, given a module for each of [`Prepared::sources`].
    pub fn link(self, card: &Card, modules: Vec<Arc<Module>>) -> Result<Program> {
        let mut sources: Vec<_> = self.sources().collect();
        sources.dedup();
        let source = (!sources.is_empty()).then(|| sources.join("\n").into());
        let (mut modules, mut products, mut steps) = (modules.into_iter(), self.products.into_iter(), Vec::new());
        for step in self.plan.steps {
            steps.extend(match step {
                Step::Dispatch(dispatch) => modules.next().map(|module| link(card, dispatch, module)).transpose()?,
                Step::Gemm(gemm) => products
                    .next()
                    .map(|product| LinkedStep::Gemm { product, places: gemm.operands.map(|each| each.place) }),
            });
        }
        Ok(Program {
            device_launches: steps.len(),
            handle: Handle::new(Linked { steps, params: self.params, written: self.written }),
            workspace: self.plan.workspace,
            source,
        })
    }
}

fn link(card: &Card, mut dispatch: Dispatch, module: Arc<Module>) -> Result<LinkedStep> {
    let [x, y, z] = dispatch.grid;
    if x > i32::MAX as usize || y.max(z) > u16::MAX.into() {
        return Err(BackendError::Unsupported(format!("a kernel needs {x} × {y} × {z} blocks, too many for CUDA")));
    }
    let (driver, mut function) = (card.context.enter()?, null_mut());
    let entry = CString::new(dispatch.entry).unwrap_or_default();
    // SAFETY: the module and the name are alive.
    unsafe { call!(driver, cuModuleGetFunction(&mut function, module.loaded.raw(), entry.as_ptr())) }?;
    let mut allowances = module.shared_bytes.lock();
    let allowed = allowances.entry(dispatch.entry).or_default();
    if dispatch.shared_bytes > *allowed {
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is alive.
        unsafe { call!(driver, cuFuncSetAttribute(function, attribute, dispatch.shared_bytes as c_int)) }?;
        *allowed = dispatch.shared_bytes;
    }
    drop(allowances);
    dispatch.source = String::new();
    Ok(LinkedStep::Dispatch { dispatch, function: Object(function), _module: module })
}

impl Linked {
    /// The program of a collective, whose parameters are its input and its result.
    pub fn transfer(transfer: Transfer, params: Vec<Param>) -> Program {
        let handle = Handle::new(Linked { steps: vec![LinkedStep::Transfer(transfer)], params, written: vec![1] });
        Program { handle, workspace: 0, device_launches: 1, source: None }
    }

    pub fn uses_cublas(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, LinkedStep::Gemm { .. }))
    }

    /// The starts and ends of the memory that a launch writes.
    pub fn written(&self, launch: &Launch) -> Result<Vec<[Address; 2]>> {
        launch.check(&self.params)?;
        let params = self.written.iter().map(|&param| (&launch.bindings[param], self.params[param].bytes()));
        let range = |(binding, bytes): (&Binding, usize)| address(binding).map(|start| [start, start + bytes as u64]);
        params.chain(launch.workspace.iter().map(|binding| (binding, launch.program.workspace))).map(range).collect()
    }

    /// Queues one run.
    pub fn run(&self, card: &Card, launch: &Launch, launch_context: &LaunchContext) -> Result<()> {
        let driver = card.context.enter()?;
        let addresses = self.addresses(launch, launch_context)?;
        self.steps.iter().try_for_each(|step| match step {
            LinkedStep::Gemm { product, places } => {
                let operands = places.map(|place| addresses.of(place));
                // SAFETY: the kernel was verified, and each binding holds its parameter.
                unsafe { card.cublas()?.run(product, operands, launch_context.cublas_workspace, launch_context.stream) }
            }
            // SAFETY: each binding holds its parameter.
            LinkedStep::Transfer(transfer) => unsafe {
                transfer.run(addresses.params[0], addresses.params[1], launch_context.stream)
            },
            LinkedStep::Dispatch { dispatch, function, .. } => {
                let args = dispatch.args.iter().map(|arg| addresses.encode(driver, arg)).collect::<Result<Vec<_>>>()?;
                let mut pointers: Vec<_> = args.iter().map(Encoded::pointer).collect();
                let ([x, y, z], mut attribute) = (dispatch.grid, programmatic_dependent_launch());
                let config = sys::CUlaunchConfig {
                    gridDimX: x as u32,
                    gridDimY: y as u32,
                    gridDimZ: z as u32,
                    blockDimX: dispatch.threads as u32,
                    blockDimY: 1,
                    blockDimZ: 1,
                    sharedMemBytes: dispatch.shared_bytes as u32,
                    hStream: launch_context.stream,
                    attrs: &mut attribute,
                    numAttrs: card.programmatic_dependent_launch.into(),
                };
                // SAFETY: as above, and the plan lists the arguments that its function takes.
                unsafe { call!(driver, cuLaunchKernelEx(&config, function.0, pointers.as_mut_ptr(), null_mut())) }
            }
        })
    }

    fn addresses<'a>(&self, launch: &Launch, launch_context: &'a LaunchContext) -> Result<Addresses<'a>> {
        launch.check(&self.params)?;
        let params: Vec<_> = launch.bindings.iter().map(address).collect::<Result<_>>()?;
        let is_on_host =
            launch.bindings.iter().map(|binding| Ok(on_host(binding)?.is_some())).collect::<Result<_>>()?;
        Ok(Addresses {
            ends: params.iter().zip(&self.params).map(|(start, param)| start + param.bytes() as u64).collect(),
            params,
            written: launch_context.written.as_ref(),
            is_on_host,
            workspace: launch.workspace.as_ref().map_or(Ok(0), address)?,
            counters: launch_context.counters,
        })
    }
}

/// The attribute that lets a kernel start before the one ahead of it has ended (PDL).
fn programmatic_dependent_launch() -> sys::CUlaunchAttribute {
    let mut value = sys::CUlaunchAttributeValue { pad: [0; _] };
    value.programmaticStreamSerializationAllowed = 1;
    let id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    sys::CUlaunchAttribute { id, pad: [0; _], value }
}

pub fn address(binding: &Binding) -> Result<Address> {
    Ok(binding.memory.handle.get::<Allocation>()?.address + binding.offset as u64)
}

/// The host's pointer to a place, if that is in its memory.
pub fn on_host(binding: &Binding) -> Result<Option<*mut u8>> {
    let pinned = binding.memory.handle.get::<Allocation>()?.on_host.as_ref();
    Ok(pinned.map(|pinned| pinned.raw().cast::<u8>().wrapping_add(binding.offset)))
}

impl Addresses<'_> {
    fn of(&self, place: Place) -> Address {
        match place {
            Place::Param(param, offset) => self.params[param].wrapping_add_signed(offset),
            Place::Workspace(offset) => self.workspace + offset as u64,
            Place::Counters => self.counters,
        }
    }

    fn is_constant(&self, param: ParamId) -> bool {
        let misses = |&[start, end]: &[Address; 2]| end <= self.params[param] || self.ends[param] <= start;
        self.written.is_some_and(|written| written.iter().all(misses))
    }

    fn encode(&self, driver: &Driver, arg: &Arg) -> Result<Encoded> {
        Ok(match arg {
            Arg::Pointer(place) => Encoded::Word(self.of(*place)),
            Arg::Bits(bits) => Encoded::Word(*bits),
            Arg::Prefetch(param, size) => Encoded::Word(if self.is_on_host[*param] { 0 } else { *size as u64 }),
            Arg::AreConstant(params) => Encoded::Word(params.iter().all(|&param| self.is_constant(param)).into()),
            Arg::TensorMap(map) => Encoded::Map(self.encode_map(driver, map)?),
            Arg::Struct(fields) => {
                let mut words = Vec::with_capacity(fields.len());
                for field in fields {
                    words.extend_from_slice(self.encode(driver, field)?.words());
                }
                Encoded::Words(words)
            }
        })
    }

    fn encode_map(&self, driver: &Driver, map: &TensorMap) -> Result<Box<EncodedMap>> {
        // Tiles are only copied, so the unsigned type of the same size stands for each.
        let kind = match map.dtype.size() {
            1 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
            _ => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT64,
        };
        let swizzle = match map.swizzle {
            32 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_32B,
            64 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            128 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            _ => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
        };
        let (dims, strides, tile, steps) = (five(&map.dims), five(&map.strides), five(&map.tile), [1; 5]);
        let mut encoded = Box::new(EncodedMap(sys::CUtensorMap { opaque: [0; _] }));
        // SAFETY: each array has an entry for each of up to five axes.
        unsafe {
            call!(
                driver,
                cuTensorMapEncodeTiled(
                    &mut encoded.0,
                    kind,
                    map.dims.len().min(5) as u32,
                    self.of(map.base) as *mut c_void,
                    dims.as_ptr(),
                    strides.as_ptr(),
                    tile.as_ptr(),
                    steps.as_ptr(),
                    sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                    swizzle,
                    sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                    sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
                )
            )
        }?;
        Ok(encoded)
    }
}

fn five<T: Copy + Default>(values: &[T]) -> [T; 5] {
    std::array::from_fn(|axis| values.get(axis).copied().unwrap_or_default())
}

impl Encoded {
    fn words(&self) -> &[u64] {
        match self {
            Encoded::Word(word) => std::slice::from_ref(word),
            Encoded::Words(words) => words,
            Encoded::Map(map) => &map.0.opaque,
        }
    }

    fn pointer(&self) -> *mut c_void {
        from_ref(self.words()).cast_mut().cast()
    }
}
