//! Finds NVRTC and cuBLASLt where toolkits, pip and conda put them.

use std::env;
use std::path::{Path, PathBuf};

use libloading::Library;

use super::OLDEST_MAJOR;

/// A library that does not come with the driver.
#[derive(Clone, Copy)]
pub enum Component {
    Nvrtc,
    Cublas,
}

/// Where to look, in order.
pub struct Search {
    pub folders: Vec<PathBuf>,
    /// Whether to ask the system's loader last.
    pub loader: bool,
}

impl Component {
    fn name(self) -> &'static str {
        match self {
            Component::Nvrtc => "NVRTC",
            Component::Cublas => "cuBLASLt",
        }
    }

    /// The name of its file. Minor versions may follow it.
    fn file(self, major: u32) -> String {
        match (self, cfg!(windows)) {
            (Component::Nvrtc, false) => format!("libnvrtc.so.{major}"),
            (Component::Nvrtc, true) => format!("nvrtc64_{major}0_0.dll"),
            (Component::Cublas, false) => format!("libcublasLt.so.{major}"),
            (Component::Cublas, true) => format!("cublasLt64_{major}.dll"),
        }
    }
}

impl Search {
    /// The folders that the environment names, then those of toolkits, then those of Python packages.
    pub fn usual() -> Search {
        let mut folders = listed(&["FERROFUSE_CUDA_LIBS", "LD_LIBRARY_PATH"]);
        let mut toolkits = listed(&["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CONDA_PREFIX"]);
        toolkits.extend(["/usr/local", "/opt"].iter().flat_map(|parent| entries(Path::new(parent), "cuda")));
        let inside = ["lib64", "lib", "bin", "bin/x64", "Library/bin"];
        folders.extend(toolkits.iter().flat_map(|root| inside.map(|folder| root.join(folder))));
        folders.push(format!("/usr/lib/{}-linux-gnu", env::consts::ARCH).into());

        let mut pythons = listed(&["VIRTUAL_ENV", "CONDA_PREFIX"]);
        pythons.extend(env::home_dir().map(|home| home.join(".local")));
        pythons.extend(listed(&["PATH"]).iter().flat_map(|bin| [bin.parent().unwrap_or(bin).to_owned(), bin.clone()]));
        folders.extend(pythons.iter().flat_map(|prefix| pip_folders(prefix)));
        Search { folders, loader: true }
    }

    /// What `load` makes of the first copy that it takes, trying the newest version that the driver can run first.
    pub fn first<T>(
        &self,
        component: Component,
        driver_major: u32,
        load: impl Fn(&Path) -> Result<T, String>,
    ) -> Result<T, String> {
        let name = component.name();
        let mut failure = None;
        for path in (OLDEST_MAJOR..=driver_major).rev().flat_map(|major| self.copies(component.file(major))) {
            match load(&path) {
                Ok(loaded) => return Ok(loaded),
                Err(why) => failure = failure.or(Some(format!("{name} at {} does not load ({why})", path.display()))),
            }
        }
        let newer = || {
            let major = (driver_major + 1..driver_major + 4).find(|&m| self.copies(component.file(m)).next().is_some());
            major.map(|major| format!("{name} {major} is too new for its driver, which runs CUDA {driver_major}"))
        };
        Err(failure.or_else(newer).unwrap_or_else(|| format!("{name} was not found")))
    }

    fn copies(&self, file: String) -> impl Iterator<Item = PathBuf> {
        let bare = self.loader.then(|| PathBuf::from(&file)).into_iter().filter(|name| open(name).is_ok());
        self.folders.iter().flat_map(move |folder| entries(folder, &file)).chain(bare)
    }
}

/// Loads a library for the rest of the process.
pub fn open(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: the initialisers of NVIDIA's libraries ask nothing of the caller, and their finalisers only run at exit.
    let library = unsafe { Library::new(path) }.map_err(|error| error.to_string())?;
    Ok(Box::leak(Box::new(library)))
}

/// The entries of a folder whose names start with `prefix`, sorted.
pub fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    let mut found: Vec<_> =
        all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix)).map(|entry| entry.path()).collect();
    found.sort();
    found
}

/// The folders of NVIDIA's packages in the Python installation at `prefix`.
pub fn pip_folders(prefix: &Path) -> Vec<PathBuf> {
    let mut libraries = entries(&prefix.join("lib"), "python3");
    libraries.push(prefix.join("Lib"));
    let vendors = libraries.iter().flat_map(|lib| ["site-packages", "dist-packages"].map(|site| lib.join(site)));
    let packages = vendors.flat_map(|site| entries(&site.join("nvidia"), "cu"));
    packages.flat_map(|package| ["lib", "bin", "bin/x86_64"].map(|folder| package.join(folder))).collect()
}

/// The paths that these environment variables list.
fn listed(variables: &[&str]) -> Vec<PathBuf> {
    let values = variables.iter().filter_map(env::var_os);
    let paths = values.flat_map(|value| env::split_paths(&value).collect::<Vec<_>>());
    paths.filter(|path| !path.as_os_str().is_empty()).collect()
}
