//! NVIDIA's libraries: finding them, loading them, and the few functions of each that are used.

pub mod bindings;
pub mod cublas;
pub mod driver;
pub mod nccl;
pub mod nvrtc;
pub mod search;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ferrofuse_ir::{BackendError, Result};

use driver::{Driver, Properties};
use nvrtc::Nvrtc;
use search::{Component, Search};

/// The oldest major version of CUDA that works.
pub const OLDEST_MAJOR: u32 = 12;

/// The oldest compute capability that works, as 10 · major + minor.
const OLDEST_CAPABILITY: u32 = 75;

/// A driver, and its cards, of which at least one can be used.
pub struct Installation {
    pub driver: Driver,
    /// Each card, with the libraries that suit it or the reason why it cannot be used.
    pub cards: Vec<(Properties, Result<Libraries>)>,
}

/// The libraries that do not come with the driver, chosen for one card.
pub struct Libraries {
    pub nvrtc: Nvrtc,
    /// Where cuBLASLt is. It is large, so it is loaded for the first product that needs it.
    pub cublas: PathBuf,
}

impl Installation {
    /// This machine's, looked for once.
    pub fn get() -> Result<&'static Installation> {
        static FOUND: OnceLock<Result<Installation>> = OnceLock::new();
        FOUND.get_or_init(|| Installation::find(driver::FILE.into(), Search::from_env)).as_ref().map_err(Clone::clone)
    }

    fn find(driver: PathBuf, search: impl FnOnce() -> Search) -> Result<Installation> {
        let driver = Driver::load(&driver)?;
        let properties = driver.cards()?;
        let search = search();
        let libraries: Vec<_> = properties.iter().map(|card| Libraries::find(&search, &driver, card)).collect();
        if let [Err(first), others @ ..] = &libraries[..]
            && others.iter().all(Result::is_err)
        {
            return Err(first.clone());
        }
        Ok(Installation { driver, cards: properties.into_iter().zip(libraries).collect() })
    }
}

impl Libraries {
    fn find(search: &Search, driver: &Driver, card: &Properties) -> Result<Libraries> {
        let (Properties { name, capability, .. }, major) = (card, driver.version / 1000);
        if *capability < OLDEST_CAPABILITY {
            let why = format!("{name} is sm_{capability}, and the CUDA back end needs sm_{OLDEST_CAPABILITY} or later");
            return Err(BackendError::Unusable(why));
        }
        let unusable = |why: String, upgrade: bool| {
            let remedy = install_command(major, upgrade);
            BackendError::Unusable(format!("{name} is there, but {why}; install what it needs with `{remedy}`"))
        };

        let mut outdated = Vec::new();
        let nvrtc = search.first(Component::Nvrtc, major, |path| {
            let nvrtc = Nvrtc::load(path).map_err(|why| format!("does not load ({why})"))?;
            if nvrtc.supports(*capability) {
                return Ok(nvrtc);
            }
            outdated.push(path.parent().map(Path::to_owned));
            Err(format!("is version {}, which cannot compile for sm_{capability}", nvrtc.version))
        });
        let nvrtc = nvrtc.map_err(|why| unusable(why, !outdated.is_empty()))?;

        // A cuBLASLt in the folder of an NVRTC that does not know the card has no kernels tuned for it, so it comes
        // last.
        let copies = || search.copies(Component::Cublas, major);
        let is_current = |path: &PathBuf| !outdated.contains(&path.parent().map(Path::to_owned));
        let cublas = copies().find(is_current).or_else(|| copies().next());
        let cublas = cublas.ok_or_else(|| unusable(search.why_missing(Component::Cublas, major), false))?;
        Ok(Libraries { nvrtc, cublas })
    }
}

/// The command that installs, or upgrades, NVRTC and cuBLASLt for a driver of this major version.
pub fn install_command(major: u32, upgrade: bool) -> String {
    let packages = match major {
        OLDEST_MAJOR => "nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12",
        _ => "\"nvidia-cuda-nvrtc==13.*\" \"nvidia-cublas==13.*\"",
    };
    format!("pip install {}{packages}", if upgrade { "--upgrade " } else { "" })
}
