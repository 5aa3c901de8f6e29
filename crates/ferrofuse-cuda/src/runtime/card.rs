//! One card: what it can do, and the programs that all of its queues share.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::sync::OnceLock;

use ferrofuse_ir::{BackendError, Capabilities, Kernel, Program, Result};
use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;

use super::compiler::{self, Compiler};
use super::context::Context;
use super::program::Prepared;
use crate::kernels;
use crate::native::cublas::Cublas;
use crate::native::{Installation, Libraries, install_command};
use crate::plan::Target;

const PROGRAMS_KEPT: NonZero<usize> = NonZero::new(8192).unwrap();

/// The first driver whose graphs can hold programmatic dependent launches.
const PDL_IN_GRAPHS_VERSION: u32 = 12030;

/// A card that is open for the rest of the process.
pub struct Card {
    pub context: &'static Context,
    pub capabilities: Capabilities,
    pub target: Target,
    pub compiler: Compiler,
    /// Whether launches use PDL, so that a kernel may start before the previous one has ended.
    pub programmatic_dependent_launch: bool,
    driver_major: u32,
    libraries: &'static Libraries,
    cublas: OnceLock<Result<Cublas>>,
    programs: Mutex<LruCache<Kernel, Program, FxBuildHasher>>,
}

impl Card {
    pub fn get(index: usize) -> Result<&'static Card> {
        static OPEN: Mutex<BTreeMap<usize, &'static Card>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        if let Some(card) = open.get(&index) {
            return Ok(card);
        }
        let card = Box::leak(Box::new(Card::open(Installation::get()?, index)?));
        open.insert(index, card);
        Ok(card)
    }

    fn open(installation: &'static Installation, index: usize) -> Result<Card> {
        let Installation { driver, cards } = installation;
        let absent = || BackendError::Absent(format!("there is no CUDA card {index}; the last is {}", cards.len() - 1));
        let (properties, libraries) = cards.get(index).ok_or_else(absent)?;
        let libraries = libraries.as_ref().map_err(Clone::clone)?;
        let (name, capability, nvrtc) = (&properties.name, properties.capability, &libraries.nvrtc);
        let forced = std::env::var("FERROFUSE_CUDA_ARCH").ok().filter(|name| !name.is_empty());
        let arch = code_path(capability, forced.as_deref())?;
        let mut target = Target::typical(arch);
        target.multiprocessors = properties.multiprocessors;
        if forced.is_none() {
            target.shared_bytes = properties.shared_bytes;
        }
        let context = Context::retain(driver, properties)?;
        let (_, memory) = context.memory()?;
        let capabilities =
            kernels::capabilities(format!("{name} (sm_{arch} kernels, NVRTC {})", nvrtc.version), memory, &target);
        Ok(Card {
            context,
            capabilities: Capabilities { can_offload: !properties.integrated, ..capabilities },
            target,
            compiler: Compiler::new(context, nvrtc, compiler::options(capability, arch)),
            programmatic_dependent_launch: arch >= 90 && driver.version >= PDL_IN_GRAPHS_VERSION,
            driver_major: driver.version / 1000,
            libraries,
            cublas: OnceLock::new(),
            programs: Mutex::new(LruCache::with_hasher(PROGRAMS_KEPT, FxBuildHasher)),
        })
    }

    /// cuBLASLt, loaded on first use.
    pub fn cublas(&self) -> Result<&Cublas> {
        let path = &self.libraries.cublas;
        let unusable = |why| {
            let (path, remedy) = (path.display(), install_command(self.driver_major, false));
            BackendError::Unusable(format!("cuBLASLt at {path} does not load ({why}); install it with `{remedy}`"))
        };
        self.context.enter()?;
        self.cublas.get_or_init(|| Cublas::load(path).map_err(unusable)).as_ref().map_err(Clone::clone)
    }

    pub fn compile(&self, kernels: &[&Kernel]) -> Result<Vec<Program>> {
        let mut programs: Vec<_> = kernels.iter().map(|&kernel| self.programs.lock().get(kernel).cloned()).collect();
        let missing = programs.iter_mut().zip(kernels).filter(|(program, _)| program.is_none());
        let prepared = missing.map(|(entry, &kernel)| Ok((entry, kernel, Prepared::new(self, kernel)?)));
        let prepared = prepared.collect::<Result<Vec<_>>>()?;
        let modules = self.compiler.modules(prepared.iter().flat_map(|(_, _, prepared)| prepared.sources()))?;
        let modules: Vec<Vec<_>> =
            prepared.iter().map(|(_, _, each)| each.sources().map(|text| modules[text].clone()).collect()).collect();
        for ((entry, kernel, prepared), modules) in prepared.into_iter().zip(modules) {
            let program = prepared.link(self, modules)?;
            self.programs.lock().put(kernel.clone(), program.clone());
            *entry = Some(program);
        }
        Ok(programs.into_iter().flatten().collect())
    }
}

/// The code path for a compute capability, or the older one that `FERROFUSE_CUDA_ARCH` names.
fn code_path(capability: u32, forced: Option<&str>) -> Result<u32> {
    let best = match capability {
        90 => 90,
        80.. => 80,
        _ => 75,
    };
    match forced {
        None => Ok(best),
        Some("sm_75") => Ok(75),
        Some("sm_80") if best >= 80 => Ok(80),
        Some("sm_90" | "sm_90a") if best == 90 => Ok(90),
        Some(name) => Err(BackendError::Unusable(format!(
            "FERROFUSE_CUDA_ARCH is {name}; it takes sm_75, sm_80 or sm_90a, and this card runs up to sm_{best}"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::code_path;

    #[test]
    fn a_card_takes_its_best_path_or_an_older_one() {
        let paths = [75, 86, 90, 120].map(|capability| code_path(capability, None).unwrap());
        assert_eq!(paths, [75, 80, 90, 80]);
        assert_eq!(code_path(90, Some("sm_75")), Ok(75));
        assert!(code_path(75, Some("sm_80")).is_err());
        assert!(code_path(90, Some("hopper")).unwrap_err().to_string().contains("FERROFUSE_CUDA_ARCH is hopper"));
    }
}
