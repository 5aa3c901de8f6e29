//! Broken and unusual installations, with stub libraries that are built for each test.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ferrofuse_ir::{BackendError, Result};
use tempfile::TempDir;

use super::search::{Environment, Search};
use super::{Installation, Libraries, driver, nvrtc};
use crate::runtime::Context;

const PIP: &str = "home/.local/lib/python3.12/site-packages/nvidia/cu13/lib";
const TOOLKIT: &str = "toolkit/lib64";

/// A folder with a stub of the driver, and room for a home folder and a toolkit.
struct Machine(TempDir);

/// What the stub of the driver answers.
struct Answers {
    version: u32,
    init_status: u32,
    /// The compute capability of each card.
    cards: &'static [u32],
    integrated: bool,
}

const WORKING: Answers = Answers { version: 13000, init_status: 0, cards: &[90], integrated: false };
const FREE_BYTES: usize = 1 << 10;
const TOTAL_BYTES: usize = 1 << 50;

impl Machine {
    fn new(Answers { version, init_status, cards, integrated }: Answers) -> Machine {
        let machine = Machine(tempfile::tempdir().unwrap());
        // The numbers of the attributes are those in NVIDIA's header.
        let attribute = format!(
            "(int* value, int attribute, int card) {{
                int sm = (int[]){{ {} }}[card];
                *value = attribute == 75 ? sm / 10 : attribute == 76 ? sm % 10 : attribute == 18 ? {} : 1;
                return 0;
            }}",
            c_list(cards),
            u8::from(integrated)
        );
        let special = [
            ("cuDriverGetVersion", format!("(int* version) {{ *version = {version}; return 0; }}")),
            ("cuInit", format!("() {{ return {init_status}; }}")),
            ("cuDeviceGetCount", format!("(int* count) {{ *count = {}; return 0; }}", cards.len())),
            ("cuDeviceGet", "(int* card, int index) { *card = index; return 0; }".into()),
            ("cuDeviceGetName", "(char* name) { __builtin_strcpy(name, \"Card\"); return 0; }".into()),
            ("cuDeviceGetAttribute", attribute),
            ("cuMemGetInfo_v2", format!("(long* a, long* b) {{ *a = {FREE_BYTES}; *b = {TOTAL_BYTES}; return 0; }}")),
        ];
        build(&machine.path("driver"), &[driver::Api::NAMES, driver::Probe::NAMES].concat(), &special);
        machine
    }

    fn path(&self, inside: &str) -> PathBuf {
        self.0.path().join(inside)
    }

    /// Installs an NVRTC that compiles for these capabilities.
    fn with_nvrtc(self, folder: &str, [major, minor]: [u32; 2], capabilities: &[u32]) -> Machine {
        let (count, list) = (capabilities.len(), c_list(capabilities));
        let special = [
            ("nvrtcVersion", format!("(int* major, int* minor) {{ *major = {major}; *minor = {minor}; return 0; }}")),
            ("nvrtcGetNumSupportedArchs", format!("(int* count) {{ *count = {count}; return 0; }}")),
            (
                "nvrtcGetSupportedArchs",
                format!("(int* to) {{ __builtin_memcpy(to, (int[]){{ {list} }}, 4 * {count}); return 0; }}"),
            ),
        ];
        build(&self.path(folder).join(format!("libnvrtc.so.{major}.{minor}.77")), nvrtc::Api::NAMES, &special);
        self
    }

    /// Installs a library that has no functions.
    fn with(self, folder: &str, file: &str) -> Machine {
        build(&self.path(folder).join(file), &[], &[]);
        self
    }

    /// The search, without the folders of the machine that the test runs on.
    fn search(&self, variables: &[(&str, &str)]) -> Search {
        let variable = |name: &str| Some(self.path(variables.iter().find(|(known, _)| *known == name)?.1).into());
        let mut folders = Search::within(&Environment { variable: &variable, home: Some(self.path("home")) }).folders;
        folders.retain(|folder| folder.starts_with(self.0.path()));
        Search { folders, loader: false }
    }

    fn find(&self) -> Result<Installation> {
        Installation::find(self.path("driver"), || self.search(&[("CUDA_HOME", "toolkit")]))
    }

    fn libraries(&self) -> Vec<Result<Libraries>> {
        self.find().unwrap().cards.into_iter().map(|(_, libraries)| libraries).collect()
    }

    fn error_message(&self) -> String {
        match self.find().err() {
            Some(BackendError::Unusable(why)) => why,
            other => panic!("expected an unusable installation, found {other:?}"),
        }
    }
}

fn c_list(numbers: &[u32]) -> String {
    numbers.iter().map(|number| format!("{number}, ")).collect()
}

/// Builds a library whose functions succeed and do nothing, but for the special ones.
fn build(path: &Path, functions: &[&str], special: &[(&str, String)]) {
    let define = |function: &&str| {
        let body = special.iter().find(|(name, _)| name == function).map_or("() { return 0; }", |(_, body)| body);
        format!("int {function}{body}\n")
    };
    let source = path.with_file_name("stand_in.c");
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&source, functions.iter().map(define).collect::<String>()).unwrap();
    assert!(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([path, &source]).status().unwrap().success());
}

#[test]
fn without_a_driver_or_a_card_cuda_is_absent() {
    let no_driver = Machine(tempfile::tempdir().unwrap());
    let reason = "no NVIDIA driver is installed; get it from your system's packages or nvidia.com/drivers, \
                  or give a container `--gpus all`";
    assert_eq!(no_driver.find().err(), Some(BackendError::Absent(reason.into())));
    let no_card = Machine::new(Answers { init_status: 100, ..WORKING });
    assert_eq!(no_card.find().err(), Some(BackendError::Absent("the NVIDIA driver finds no card".into())));
}

#[test]
fn an_old_or_failing_driver_is_named() {
    assert!(Machine::new(Answers { version: 11080, ..WORKING }).error_message().contains("it runs CUDA 11"));
    // The second is a code that the bindings do not know, as a newer driver may give.
    for init_status in [803, 990] {
        let error_message = Machine::new(Answers { init_status, ..WORKING }).error_message();
        assert!(error_message.contains(&format!("does not start: CUDA error {init_status} in cuInit")));
    }
}

#[test]
fn a_missing_library_comes_with_its_install_command() {
    let machine = Machine::new(Answers { version: 12080, ..WORKING });
    assert!(machine.error_message().starts_with("Card is there, but NVRTC was not found"));
    let error_message = machine.with_nvrtc(PIP, [12, 8], &[90]).error_message();
    assert!(error_message.contains("cuBLASLt was not found"));
    assert!(error_message.ends_with("`pip install nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12`"));
}

#[test]
fn a_library_that_lacks_a_function_is_named() {
    let error_message = Machine::new(WORKING).with(PIP, "libnvrtc.so.13").error_message();
    assert!(error_message.contains("libnvrtc.so.13 does not load (it lacks nvrtcVersion)"));
}

#[test]
fn nvrtc_newer_than_the_driver_is_passed_over() {
    let machine = Machine::new(Answers { version: 12040, ..WORKING });
    let machine = machine.with_nvrtc(PIP, [13, 0], &[90]).with(PIP, "libcublasLt.so.12");
    assert!(machine.error_message().contains("NVRTC 13 is too new for its driver, which runs CUDA 12"));
    assert_eq!(machine.with_nvrtc(PIP, [12, 9], &[90]).libraries().remove(0).unwrap().nvrtc.version, "12.9");
}

#[test]
fn libraries_older_than_the_driver_are_taken() {
    let machine = Machine::new(WORKING).with_nvrtc(PIP, [12, 8], &[90]).with(PIP, "libcublasLt.so.12.8.4.1");
    assert_eq!(machine.libraries().remove(0).unwrap().nvrtc.version, "12.8");
}

#[test]
fn libraries_that_do_not_know_the_card_are_passed_over() {
    let machine = Machine::new(Answers { version: 12090, cards: &[120], ..WORKING });
    let machine = machine.with_nvrtc(TOOLKIT, [12, 6], &[75, 80, 90]).with(TOOLKIT, "libcublasLt.so.12");
    let error_message = machine.error_message();
    assert!(error_message.contains("is version 12.6, which cannot compile for sm_120"), "{error_message}");
    assert!(error_message.ends_with("`pip install --upgrade nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12`"));

    let machine = machine.with_nvrtc(PIP, [12, 9], &[75, 80, 90, 120]);
    let found = machine.libraries().remove(0).unwrap();
    assert_eq!((&*found.nvrtc.version, found.cublas.parent()), ("12.9", Some(&*machine.path(TOOLKIT))));

    // A toolkit has several names for each library.
    let machine = machine.with(TOOLKIT, "libcublasLt.so.12.6.4.1").with(PIP, "libcublasLt.so.12");
    assert_eq!(machine.libraries().remove(0).unwrap().cublas.parent(), Some(&*machine.path(PIP)));
}

#[test]
fn hopper_needs_nvrtc_12_1() {
    let machine = Machine::new(Answers { cards: &[89, 90], ..WORKING });
    let machine = machine.with_nvrtc(TOOLKIT, [12, 0], &[89, 90]).with(TOOLKIT, "libcublasLt.so.12");
    let libraries = machine.with_nvrtc(PIP, [12, 1], &[89, 90]).libraries();
    assert_eq!(libraries.into_iter().map(|found| found.unwrap().nvrtc.version).collect::<Vec<_>>(), ["12.0", "12.1"]);
}

#[test]
fn each_card_gets_its_own_answer() {
    let machine = Machine::new(Answers { cards: &[61, 120, 86], ..WORKING });
    assert_eq!(machine.error_message(), "Card is sm_61, and the CUDA back end needs sm_75 or later");
    let machine = machine.with_nvrtc(TOOLKIT, [12, 6], &[61, 86]).with(TOOLKIT, "libcublasLt.so.12");
    assert_eq!(machine.libraries().iter().map(Result::is_ok).collect::<Vec<_>>(), [false, false, true]);
}

#[test]
fn packages_are_found_wherever_pip_puts_them() {
    let unix = "lib/python3.12/site-packages";
    let store = "local/Packages/PythonSoftwareFoundation.Python.3.12_qbz5n2kfra8p0/LocalCache/local-packages";
    let places = [
        (("VIRTUAL_ENV", "venv"), format!("venv/{unix}")),
        (("PATH", "usr/local/bin"), "usr/local/lib64/python3.13/site-packages".into()),
        (("PATH", "usr/local/bin"), "usr/local/lib/python3.11/dist-packages".into()),
        (("PYTHONPATH", "packages"), "packages".into()),
        (("PYTHONUSERBASE", "base"), format!("base/{unix}")),
        (("PATH", "bin"), format!("home/.pyenv/versions/3.12.4/{unix}")),
        (("PATH", "opt/pyenv/shims"), format!("opt/pyenv/versions/3.12.4/{unix}")),
        (("PYENV_ROOT", "opt/pyenv"), format!("opt/pyenv/versions/3.12.4/{unix}")),
        (("PATH", "home/.asdf/shims"), format!("home/.asdf/installs/python/3.12.4/{unix}")),
        (("PATH", "pyenv-win/shims"), "pyenv-win/versions/3.12.4/Lib/site-packages".into()),
        (("APPDATA", "roaming"), "roaming/Python/Python312/site-packages".into()),
        (("LOCALAPPDATA", "local"), "local/Programs/Python/Python312/Lib/site-packages".into()),
        (("LOCALAPPDATA", "local"), "local/Python/pythoncore-3.14-64/Lib/site-packages".into()),
        (("LOCALAPPDATA", "local"), format!("{store}/Python312/site-packages")),
    ];
    for (variable, site) in places {
        let machine = Machine(tempfile::tempdir().unwrap());
        let folder = machine.path(&site).join("nvidia/cuda_nvrtc/bin");
        fs::create_dir_all(&folder).unwrap();
        assert!(machine.search(&[variable]).folders.contains(&folder), "{site}");
    }
}

#[test]
fn an_integrated_card_has_what_the_host_has_available() {
    let free_bytes = |integrated| {
        let machine = Machine::new(Answers { integrated, ..WORKING });
        let driver = Box::leak(Box::new(driver::Driver::load(&machine.path("driver")).unwrap()));
        Context::retain(driver, &driver.cards().unwrap()[0]).unwrap().memory().unwrap().0
    };
    assert_eq!(free_bytes(false), FREE_BYTES);

    let meminfo = fs::read_to_string("/proc/meminfo").unwrap();
    let line = meminfo.lines().find(|line| line.starts_with("MemAvailable:")).unwrap();
    let available = line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10;
    // Other processes take and free memory between the two looks.
    assert!((available / 2..available * 2).contains(&free_bytes(true)));
}
