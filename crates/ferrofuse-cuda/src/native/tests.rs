//! Broken and unusual installations, played by stand-in libraries that are built for each test.

use std::fs;
use std::path::Path;
use std::process::Command;

use ferrofuse_ir::{BackendError, Result};
use tempfile::TempDir;

use super::Installation;
use super::search::{Search, pip_folders};

/// A folder with a stand-in for the driver, and room for the other libraries where pip would put them.
struct Machine(TempDir);

impl Machine {
    fn new(version: u32, init_status: i32) -> Machine {
        let machine = Machine(tempfile::tempdir().unwrap());
        let special = [
            ("cuDriverGetVersion", format!("(int* version) {{ *version = {version}; return 0; }}")),
            ("cuInit", format!("() {{ return {init_status}; }}")),
            ("cuDeviceGetCount", "(int* count) { *count = 1; return 0; }".into()),
            ("cuDeviceGetName", "(char* name) { __builtin_strcpy(name, \"Card\"); return 0; }".into()),
        ];
        build(&machine.0.path().join("driver"), include_str!("driver.rs"), &special);
        machine
    }

    /// Installs a library that has the functions that `bindings` names.
    fn with(self, file: &str, bindings: &str) -> Machine {
        let folder = self.0.path().join("lib/python3.12/site-packages/nvidia/cu13/lib");
        fs::create_dir_all(&folder).unwrap();
        build(&folder.join(file), bindings, &[]);
        self
    }

    fn find(&self) -> Result<Vec<String>> {
        let search = || Search { folders: pip_folders(self.0.path()), loader: false };
        Installation::find(self.0.path().join("driver"), search).map(|found| found.cards)
    }

    fn complaint(&self) -> String {
        match self.find() {
            Err(BackendError::Unusable(why)) => why,
            other => panic!("expected an unusable installation, found {other:?}"),
        }
    }
}

/// Builds a library whose functions succeed and do nothing, but for the special ones.
fn build(path: &Path, bindings: &str, special: &[(&str, String)]) {
    let symbols = bindings.split(" = \"").filter_map(|rest| Some(rest.split_once("\"(")?.0));
    let define = |symbol| {
        let body = special.iter().find(|(name, _)| *name == symbol).map_or("() { return 0; }", |(_, body)| body);
        format!("int {symbol}{body}\n")
    };
    let source = path.with_file_name("stand_in.c");
    fs::write(&source, symbols.map(define).collect::<String>()).unwrap();
    assert!(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([path, &source]).status().unwrap().success());
}

const NVRTC: &str = include_str!("nvrtc.rs");

#[test]
fn without_a_driver_or_a_card_cuda_is_absent() {
    let no_driver = Machine(tempfile::tempdir().unwrap());
    let reason = "no NVIDIA driver is installed; get it from your system's packages or nvidia.com/drivers, \
                  or give a container `--gpus all`";
    assert_eq!(no_driver.find(), Err(BackendError::Absent(reason.into())));
    assert_eq!(Machine::new(13000, 100).find(), Err(BackendError::Absent("the NVIDIA driver finds no card".into())));
}

#[test]
fn an_old_or_failing_driver_is_named() {
    assert!(Machine::new(11080, 0).complaint().contains("it runs CUDA 11"));
    assert!(Machine::new(13000, 803).complaint().contains("does not start: CUDA error 803"));
}

#[test]
fn a_missing_library_comes_with_its_install_command() {
    let machine = Machine::new(12080, 0);
    assert!(machine.complaint().starts_with("Card is there, but NVRTC was not found"));
    let complaint = machine.with("libnvrtc.so.12", NVRTC).complaint();
    assert!(complaint.contains("cuBLASLt was not found"));
    assert!(complaint.ends_with("`pip install nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12`"));
}

#[test]
fn a_library_that_lacks_a_function_is_named() {
    let complaint = Machine::new(13000, 0).with("libnvrtc.so.13", "").complaint();
    assert!(complaint.contains("libnvrtc.so.13 does not load (it lacks nvrtcVersion)"));
}

#[test]
fn nvrtc_newer_than_the_driver_is_passed_over() {
    let machine = Machine::new(12040, 0).with("libnvrtc.so.13", NVRTC).with("libcublasLt.so.12", "");
    assert!(machine.complaint().contains("NVRTC 13 is too new for its driver, which runs CUDA 12"));
    assert_eq!(machine.with("libnvrtc.so.12", NVRTC).find().unwrap(), ["Card"]);
}

#[test]
fn names_with_whole_versions_are_found() {
    let machine = Machine::new(13000, 0).with("libnvrtc.so.12.8.93", NVRTC).with("libcublasLt.so.13.1.0.3", "");
    assert_eq!(machine.find().unwrap(), ["Card"]);
}
