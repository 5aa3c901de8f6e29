//! Turns source into loaded modules, from an LRU cache in memory, from disk or through NVRTC.

use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::thread;

use ferrofuse_ir::Result;
use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::cache::DiskCache;
use super::context::{Context, LoadedModule};
use crate::kernels::PRELUDE;
use crate::native::nvrtc::Nvrtc;

const MODULES_KEPT: NonZero<usize> = NonZero::new(2048).unwrap();

/// NVRTC recurses deeply on long kernels.
const STACK_BYTES: usize = 16 << 20;

/// Loaded machine code.
pub struct Module {
    pub loaded: LoadedModule,
    /// The most dynamic shared memory that its functions were allowed so far, by entry.
    pub shared_bytes: Mutex<FxHashMap<&'static str, usize>>,
}

/// The compiler for one card.
pub struct Compiler {
    context: &'static Context,
    nvrtc: &'static Nvrtc,
    options: Vec<String>,
    modules: Mutex<LruCache<String, Arc<Module>, FxBuildHasher>>,
    disk: DiskCache,
    compilations: AtomicU64,
}

impl Compiler {
    pub fn new(context: &'static Context, nvrtc: &'static Nvrtc, options: Vec<String>) -> Compiler {
        let modules = Mutex::new(LruCache::with_hasher(MODULES_KEPT, FxBuildHasher));
        Compiler { context, nvrtc, options, modules, disk: DiskCache::from_env(), compilations: AtomicU64::new(0) }
    }

    pub fn compilations(&self) -> u64 {
        self.compilations.load(Ordering::Relaxed)
    }

    /// The module of each source.
    pub fn modules<'a>(&self, sources: impl Iterator<Item = &'a str>) -> Result<FxHashMap<&'a str, Arc<Module>>> {
        let (mut found, mut missing) = (FxHashMap::default(), Vec::new());
        for source in sources {
            match self.modules.lock().get(source).cloned() {
                Some(module) => drop(found.insert(source, module)),
                None if missing.contains(&source) => {}
                None => missing.push(source),
            }
        }
        for (&source, cubin) in missing.iter().zip(in_parallel(&missing, |source| self.cubin(source))) {
            let module = Arc::new(Module { loaded: self.context.module(&cubin?)?, shared_bytes: Mutex::default() });
            self.modules.lock().put(source.to_owned(), module.clone());
            found.insert(source, module);
        }
        Ok(found)
    }

    fn cubin(&self, source: &str) -> Result<Vec<u8>> {
        let text = format!("// NVRTC {} {}\n{PRELUDE}{source}", self.nvrtc.version, self.options.join(" "));
        if let Some(cubin) = self.disk.get(&text) {
            return Ok(cubin);
        }
        let (cubin, _) = self.nvrtc.compile(&text, &self.options)?;
        self.compilations.fetch_add(1, Ordering::Relaxed);
        if let Err(error) = self.disk.put(&text, &cubin) {
            tracing::debug!("a compiled kernel cannot be cached on disk: {error}");
        }
        Ok(cubin)
    }
}

/// NVRTC's options for the code path `arch` on a card of this compute capability.
pub fn options(capability: u32, arch: u32) -> Vec<String> {
    let suffix = if arch == 90 { "a" } else { "" };
    let machine = format!("--gpu-architecture=sm_{capability}{suffix}");
    vec![machine, format!("-DARCH={arch}"), "--std=c++17".into(), "--fmad=false".into(), "-default-device".into()]
}

/// The result of `work` for each item, computed on all cores.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    if items.is_empty() {
        return Vec::new();
    }
    let next = AtomicUsize::new(0);
    let results: Vec<Mutex<Option<R>>> = items.iter().map(|_| Mutex::new(None)).collect();
    let drain = || {
        let claims = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for index in claims.take_while(|&index| index < items.len()) {
            *results[index].lock() = Some(work(&items[index]));
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from).min(items.len()) {
            if thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, drain).is_err() {
                drain();
            }
        }
    });
    results.into_iter().map(|result| result.into_inner().expect("every item was claimed")).collect()
}
