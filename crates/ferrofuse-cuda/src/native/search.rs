//! Finds NVRTC, cuBLASLt and NCCL where toolkits, pip and conda put them.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use libloading::Library;

use super::OLDEST_MAJOR;

/// A library that does not come with the driver.
#[derive(Clone, Copy)]
pub enum Component {
    Nvrtc,
    Cublas,
    Nccl,
}

/// Where to look, in order.
pub struct Search {
    pub folders: Vec<PathBuf>,
    /// Whether to ask the system's loader last.
    pub loader: bool,
}

/// What tells where libraries may be.
pub struct Environment<'a> {
    pub variable: &'a dyn Fn(&str) -> Option<OsString>,
    pub home: Option<PathBuf>,
}

impl Component {
    fn name(self) -> &'static str {
        match self {
            Component::Nvrtc => "NVRTC",
            Component::Cublas => "cuBLASLt",
            Component::Nccl => "NCCL",
        }
    }

    /// The name of its file. Minor versions may follow it.
    fn file(self, major: u32) -> String {
        match (self, cfg!(windows)) {
            (Component::Nvrtc, false) => format!("libnvrtc.so.{major}"),
            (Component::Nvrtc, true) => format!("nvrtc64_{major}0_0.dll"),
            (Component::Cublas, false) => format!("libcublasLt.so.{major}"),
            (Component::Cublas, true) => format!("cublasLt64_{major}.dll"),
            (Component::Nccl, _) => "libnccl.so.2".to_owned(),
        }
    }
}

impl Search {
    /// The folders that the environment names, then those of toolkits, then those of Python packages.
    pub fn from_env() -> Search {
        Search::within(&Environment { variable: &|name| env::var_os(name), home: env::home_dir() })
    }

    pub fn within(environment: &Environment) -> Search {
        let mut folders = environment.listed(&["FERROFUSE_CUDA_LIBS", "LD_LIBRARY_PATH"]);
        let mut toolkits = environment.listed(&["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CONDA_PREFIX"]);
        toolkits.extend(["/usr/local", "/opt"].iter().flat_map(|parent| entries(Path::new(parent), "cuda")));
        let inside = ["lib64", "lib", "bin", "bin/x64", "Library/bin"];
        folders.extend(toolkits.iter().flat_map(|root| inside.map(|folder| root.join(folder))));
        folders.push(format!("/usr/lib/{}-linux-gnu", env::consts::ARCH).into());

        let mut sites = environment.listed(&["PYTHONPATH"]);
        sites.extend(environment.python_prefixes().iter().flat_map(|prefix| site_folders(prefix)));
        folders.extend(sites.iter().flat_map(|site| pip_folders(site)));
        Search { folders, loader: true }
    }

    /// Loads the first of the [`copies`](Search::copies) that `load` accepts. An error of `load` is a predicate, such
    /// as "does not load", and is reported after the library's name and path.
    pub fn first<T>(
        &self,
        component: Component,
        driver_major: u32,
        mut load: impl FnMut(&Path) -> Result<T, String>,
    ) -> Result<T, String> {
        let mut failure = None;
        for path in self.copies(component, driver_major) {
            match load(&path) {
                Ok(loaded) => return Ok(loaded),
                Err(why) => failure = failure.or(Some(format!("{} at {} {why}", component.name(), path.display()))),
            }
        }
        Err(failure.unwrap_or_else(|| self.why_missing(component, driver_major)))
    }

    /// The copies that the driver can run, those of the newest major version first.
    pub fn copies(&self, component: Component, driver_major: u32) -> impl Iterator<Item = PathBuf> {
        (OLDEST_MAJOR..=driver_major).rev().flat_map(move |major| self.files(component.file(major)))
    }

    /// Why there are no [`copies`](Search::copies).
    pub fn why_missing(&self, component: Component, driver_major: u32) -> String {
        let name = component.name();
        match (driver_major + 1..driver_major + 4).find(|&major| self.files(component.file(major)).next().is_some()) {
            Some(major) => format!("{name} {major} is too new for its driver, which runs CUDA {driver_major}"),
            None => format!("{name} was not found"),
        }
    }

    fn files(&self, file: String) -> impl Iterator<Item = PathBuf> {
        let bare = self.loader.then(|| PathBuf::from(&file)).into_iter().filter(|name| open(name).is_ok());
        self.folders.iter().flat_map(move |folder| entries(folder, &file)).chain(bare)
    }
}

impl Environment<'_> {
    /// The paths that these variables list.
    fn listed(&self, variables: &[&str]) -> Vec<PathBuf> {
        let values = variables.iter().filter_map(|name| (self.variable)(name));
        let paths = values.flat_map(|value| env::split_paths(&value).collect::<Vec<_>>());
        paths.filter(|path| !path.as_os_str().is_empty()).collect()
    }

    /// The folders that `pip install` may have installed into: the active environment, the user's own packages, each
    /// Python on `PATH`, and those that are started through a shim or a launcher.
    fn python_prefixes(&self) -> Vec<PathBuf> {
        let mut prefixes = self.listed(&["VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONUSERBASE"]);
        prefixes.extend(self.home.iter().map(|home| home.join(".local")));
        prefixes.extend(self.listed(&["APPDATA"]).iter().map(|data| data.join("Python")));

        let mut managers = self.listed(&["PYENV_ROOT"]);
        for bin in self.listed(&["PATH"]) {
            let parent = bin.parent().unwrap_or(&bin).to_owned();
            if bin.ends_with("shims") {
                managers.push(parent);
            } else {
                prefixes.extend([parent, bin]);
            }
        }
        managers.extend(self.home.iter().map(|home| home.join(".pyenv")));
        // The first is pyenv's layout, and the second that of asdf and mise.
        let versions = managers.iter().flat_map(|root| [root.join("versions"), root.join("installs/python")]);
        prefixes.extend(versions.flat_map(|folder| entries(&folder, "")));

        for data in self.listed(&["LOCALAPPDATA"]) {
            // Those of python.org's installer and its install manager, and the packages of the Microsoft Store's.
            prefixes.extend(entries(&data.join("Programs/Python"), "Python3"));
            prefixes.extend(entries(&data.join("Python"), "pythoncore"));
            let store = entries(&data.join("Packages"), "PythonSoftwareFoundation.Python");
            prefixes.extend(store.iter().map(|package| package.join("LocalCache/local-packages")));
        }
        prefixes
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
    found.sort_unstable();
    found
}

/// Where a Python installation, or a user's base folder, keeps its packages on Unix and on Windows.
fn site_folders(prefix: &Path) -> Vec<PathBuf> {
    let mut libraries = ["lib", "lib64"].map(|lib| entries(&prefix.join(lib), "python3")).concat();
    libraries.push(prefix.join("Lib"));
    libraries.extend(entries(prefix, "Python3"));
    libraries.iter().flat_map(|lib| ["site-packages", "dist-packages"].map(|site| lib.join(site))).collect()
}

/// The folders of NVIDIA's libraries among the packages in `site`.
fn pip_folders(site: &Path) -> Vec<PathBuf> {
    let packages = ["cu", "nccl"].map(|prefix| entries(&site.join("nvidia"), prefix)).concat();
    packages.iter().flat_map(|package| ["lib", "bin", "bin/x86_64"].map(|folder| package.join(folder))).collect()
}
