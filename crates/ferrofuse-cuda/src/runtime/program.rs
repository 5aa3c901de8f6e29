//! A plan joined to its machine code, and how one run of it is queued.

use std::ffi::{CString, c_int, c_void};
use std::ptr::{from_ref, null};
use std::sync::Arc;

use ferrofuse_ir::{BackendError, Binding, Handle, Kernel, Launch, Param, Program, Result};

use super::Card;
use super::compiler::Module;
use super::context::Allocation;
use crate::kernels;
use crate::native::Object;
use crate::native::cublas::Product;
use crate::native::driver::{self, Address, Driver, EncodedMap, LaunchConfig, call};
use crate::plan::{Arg, Dispatch, Place, Plan, Step, TensorMap};

/// A plan whose library products have their algorithms.
pub struct Prepared {
    plan: Plan,
    products: Vec<Product>,
    params: Vec<Param>,
}

/// What a [`Program`] of this back end holds.
pub struct Linked {
    steps: Vec<Ready>,
    params: Vec<Param>,
}

enum Ready {
    Dispatch { dispatch: Dispatch, function: Object, _module: Arc<Module> },
    Gemm { product: Product, places: [Place; 3] },
}

/// A stream, and the memory that its launches share.
pub struct Lane {
    pub stream: Object,
    pub counters: Address,
    /// Set if any of the launches has a library product.
    pub library_workspace: Address,
}

/// The address of each [`Place`] in one run.
struct Addresses {
    params: Vec<Address>,
    workspace: Address,
    counters: Address,
}

/// An argument as the driver takes it.
enum Encoded {
    Word(u64),
    Words(Vec<u64>),
    Map(Box<EncodedMap>),
}

impl Prepared {
    pub fn new(card: &Card, kernel: &Kernel) -> Result<Prepared> {
        let params = kernel.bound_params().to_vec();
        let plan = kernels::plan(kernel, &card.target)?;
        let gemms = plan.steps.iter().filter_map(|step| match step {
            Step::Gemm(gemm) => Some(card.cublas().and_then(|cublas| cublas.prepare(gemm))),
            Step::Dispatch(_) => None,
        });
        Ok(match gemms.collect::<Result<_>>()? {
            Some(products) => Prepared { plan, products, params },
            None => {
                Prepared { plan: kernels::plan_without_library(kernel, &card.target)?, products: Vec::new(), params }
            }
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
                Step::Gemm(gemm) => {
                    products.next().map(|product| Ready::Gemm { product, places: gemm.operands.map(|each| each.place) })
                }
            });
        }
        Ok(Program {
            handle: Handle::new(Linked { steps, params: self.params }),
            workspace: self.plan.workspace,
            source,
        })
    }
}

fn link(card: &Card, mut dispatch: Dispatch, module: Arc<Module>) -> Result<Ready> {
    let [x, y, z] = dispatch.grid;
    if x > i32::MAX as usize || y.max(z) > u16::MAX.into() {
        return Err(BackendError::Unsupported(format!("a kernel needs {x} × {y} × {z} blocks, too many for CUDA")));
    }
    let (driver, mut function) = (card.context.enter()?, Object::NULL);
    let entry = CString::new(dispatch.entry).unwrap_or_default();
    // SAFETY: the module and the name are alive.
    unsafe { call!(driver, function(&mut function, module.loaded.object, entry.as_ptr())) }?;
    let mut allowances = module.shared_bytes.lock();
    let allowed = allowances.entry(dispatch.entry).or_default();
    if dispatch.shared_bytes > *allowed {
        let bytes = dispatch.shared_bytes as c_int;
        // SAFETY: the function is alive.
        unsafe { call!(driver, set_function_attribute(function, driver::FUNCTION_DYNAMIC_SHARED_BYTES, bytes)) }?;
        *allowed = dispatch.shared_bytes;
    }
    drop(allowances);
    dispatch.source = String::new();
    Ok(Ready::Dispatch { dispatch, function, _module: module })
}

impl Linked {
    pub fn uses_library(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Ready::Gemm { .. }))
    }

    /// Queues one run.
    pub fn run(&self, card: &Card, launch: &Launch, lane: &Lane) -> Result<()> {
        let driver = card.context.enter()?;
        let addresses = self.addresses(launch, lane)?;
        self.steps.iter().try_for_each(|step| match step {
            Ready::Gemm { product, places } => {
                let operands = places.map(|place| addresses.of(place));
                // SAFETY: the kernel was verified, and each binding holds its parameter.
                unsafe { card.cublas()?.run(product, operands, lane.library_workspace, lane.stream) }
            }
            Ready::Dispatch { dispatch, function, .. } => {
                let args = dispatch.args.iter().map(|arg| addresses.encode(driver, arg)).collect::<Result<Vec<_>>>()?;
                let pointers: Vec<_> = args.iter().map(Encoded::pointer).collect();
                let config = LaunchConfig {
                    grid: dispatch.grid.map(|blocks| blocks as u32),
                    block: [dispatch.threads as u32, 1, 1],
                    shared_bytes: dispatch.shared_bytes as u32,
                    stream: lane.stream,
                    attributes: &driver::EARLY_START,
                    attribute_count: card.starts_early.into(),
                };
                // SAFETY: as above, and the plan lists the arguments that its function takes.
                unsafe { call!(driver, launch(&config, *function, pointers.as_ptr(), null())) }
            }
        })
    }

    fn addresses(&self, launch: &Launch, lane: &Lane) -> Result<Addresses> {
        launch.check(&self.params)?;
        let params = launch.bindings.iter().map(address).collect::<Result<_>>()?;
        Ok(Addresses { params, workspace: launch.workspace.as_ref().map_or(Ok(0), address)?, counters: lane.counters })
    }
}

pub fn address(binding: &Binding) -> Result<Address> {
    Ok(binding.memory.handle.get::<Allocation>()?.address + binding.offset as u64)
}

impl Addresses {
    fn of(&self, place: Place) -> Address {
        match place {
            Place::Param(param, offset) => self.params[param].wrapping_add_signed(offset),
            Place::Workspace(offset) => self.workspace + offset as u64,
            Place::Counters => self.counters,
        }
    }

    fn encode(&self, driver: &Driver, arg: &Arg) -> Result<Encoded> {
        Ok(match arg {
            Arg::Pointer(place) => Encoded::Word(self.of(*place)),
            Arg::Bits(bits) => Encoded::Word(*bits),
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
        const FETCH_256_BYTES: c_int = 3;
        // Tiles are only copied, so the unsigned type of the same size stands for each.
        let kind = [0, 1, 2, 4][map.dtype.size().ilog2() as usize];
        let swizzle = map.swizzle.checked_ilog2().map_or(0, |bits| bits as c_int - 4);
        let (rank, base) = (map.dims.len().min(5), self.of(map.base));
        let (dims, strides, tile) = (five(&map.dims), five(&map.strides), five(&map.tile));
        let (dims, strides, tile, steps) = (dims.as_ptr(), strides.as_ptr(), tile.as_ptr(), [1; 5]);
        let mut encoded = Box::<EncodedMap>::default();
        let (out, rank, steps) = (&raw mut *encoded, rank as u32, steps.as_ptr());
        // SAFETY: each array has an entry for each of up to five axes.
        unsafe {
            call!(driver, encode_map(out, kind, rank, base, dims, strides, tile, steps, 0, swizzle, FETCH_256_BYTES, 0))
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
            Encoded::Map(map) => &map.0,
        }
    }

    fn pointer(&self) -> *const c_void {
        from_ref(self.words()).cast()
    }
}
