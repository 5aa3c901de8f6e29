//! Compiles kernels with NVRTC and no card, for the tests.

use std::{env, fs, path::Path};

use ferrofuse_ir::Kernel;

use crate::kernels::{self, PRELUDE};
use crate::native::nvrtc::Nvrtc;
use crate::native::search::{Component, Search};
use crate::plan::Target;
use crate::runtime::{in_parallel, options};

/// Compiles each distinct source of the named kernels for a code path, and panics if one fails.
///
/// With `FERROFUSE_CUDA_DUMP` naming a folder, each one's source, cubin and resource report are left there.
pub fn compile(kernels: &[(String, Kernel)], arch: u32) {
    // A test of one version must not find a newer one elsewhere.
    let only = |folders| Search { folders: env::split_paths(&folders).collect(), loader: false };
    let search = env::var_os("FERROFUSE_CUDA_LIBS").map_or_else(Search::from_env, only);
    let nvrtc = search.first(Component::Nvrtc, 13, Nvrtc::load).unwrap();
    if !nvrtc.supports(arch) {
        assert_eq!((&*nvrtc.version, arch), ("12.0", 90), "this is the one pair that no card ever gets");
        return;
    }
    let mut sources: Vec<(String, String)> = Vec::new();
    for (name, kernel) in kernels {
        let plan = kernels::plan(kernel, &Target::typical(arch)).unwrap_or_else(|error| panic!("{name}: {error}"));
        for (step, source) in plan.sources().map(|source| format!("{PRELUDE}{source}")).enumerate() {
            if sources.iter().all(|(_, known)| *known != source) {
                sources.push((format!("{name} {step} sm_{arch}").replace(|c: char| !c.is_alphanumeric(), "_"), source));
            }
        }
    }
    let options = [options(arch, arch), vec!["--ptxas-options=-v".into()]].concat();
    let failures = in_parallel(&sources, |(name, source)| {
        dump(name, "cu", source.as_bytes());
        let (cubin, log) = match nvrtc.compile(source, &options) {
            Ok(compiled) => compiled,
            Err(error) => return Some(format!("{name}: {error}")),
        };
        dump(name, "cubin", &cubin);
        dump(name, "log", log.as_bytes());
        None
    });
    let failures: Vec<_> = failures.into_iter().flatten().collect();
    assert!(
        failures.is_empty(),
        "{} of {} sources failed; the first is {}",
        failures.len(),
        sources.len(),
        failures[0]
    );
}

fn dump(name: &str, extension: &str, contents: &[u8]) {
    if let Some(folder) = env::var_os("FERROFUSE_CUDA_DUMP") {
        fs::create_dir_all(&folder).unwrap();
        fs::write(Path::new(&folder).join(name).with_extension(extension), contents).unwrap();
    }
}
