//! Finds the back ends and opens their devices. No other module names one.

use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use ferrofuse_ir::{Backend, BackendError, Interpreter};
use parking_lot::Mutex;

use crate::error::bail;
use crate::launch::Launch;
use crate::{Device, Error, Result};

/// What one back end found on this machine, from [`Device::backends`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BackendStatus {
    /// `"cpu"`, `"cuda"` or `"wgpu"`.
    pub name: &'static str,
    /// A description of each device in the order of their numbers, or why there is none and how to get one.
    pub devices: Result<Vec<String>>,
}

type BackendResult<T> = Result<T, BackendError>;

/// How to find and open the devices of a back end for GPUs.
struct GpuBackend {
    name: &'static str,
    /// False where a quick look shows that there is no such GPU.
    is_likely: fn() -> bool,
    /// The devices, hardware ones first.
    list: fn() -> BackendResult<Vec<Adapter>>,
    open: fn(usize) -> BackendResult<Arc<dyn Backend>>,
}

struct Adapter {
    description: String,
    /// Whether it only emulates a GPU on the CPU.
    is_software: bool,
}

fn count_hardware(adapters: &[Adapter]) -> usize {
    adapters.iter().take_while(|adapter| !adapter.is_software).count()
}

#[cfg(feature = "cuda")]
const CUDA: GpuBackend = GpuBackend {
    name: "cuda",
    is_likely: || true,
    list: || {
        Ok(ferrofuse_cuda::devices()?
            .into_iter()
            .map(|description| Adapter { description, is_software: false })
            .collect())
    },
    open: ferrofuse_cuda::open,
};
#[cfg(not(feature = "cuda"))]
const CUDA: GpuBackend =
    GpuBackend { name: "cuda", is_likely: || false, list: || not_built("cuda"), open: |_| not_built("cuda") };

#[cfg(feature = "wgpu")]
const WGPU: GpuBackend = GpuBackend {
    name: "wgpu",
    is_likely: ferrofuse_wgpu::may_have_hardware,
    list: || {
        let adapters = ferrofuse_wgpu::adapters()?.into_iter();
        Ok(adapters.map(|found| Adapter { description: found.description, is_software: found.software }).collect())
    },
    open: ferrofuse_wgpu::open,
};
#[cfg(not(feature = "wgpu"))]
const WGPU: GpuBackend =
    GpuBackend { name: "wgpu", is_likely: || false, list: || not_built("wgpu"), open: |_| not_built("wgpu") };

#[cfg(not(all(feature = "cuda", feature = "wgpu")))]
fn not_built<T>(feature: &str) -> BackendResult<T> {
    Err(BackendError::Absent(format!("this program was built without ferrofuse's `{feature}` feature")))
}

/// The best device, and why each better one that is in the machine cannot be used.
static BEST: LazyLock<(Device, Vec<Error>)> = LazyLock::new(|| first_usable([CUDA, WGPU]));

fn first_usable(backends: impl IntoIterator<Item = GpuBackend>) -> (Device, Vec<Error>) {
    let mut passed_over = Vec::new();
    for gpus in backends.into_iter().filter(|gpus| (gpus.is_likely)()) {
        let hardware = match (gpus.list)() {
            Ok(found) => count_hardware(&found),
            Err(BackendError::Absent(_)) => continue,
            Err(error) => {
                passed_over.push(error.into());
                continue;
            }
        };
        for device in (0..hardware).map(|index| gpus.device((local_rank() + index) % hardware)) {
            match device.check() {
                Ok(()) => return (device, passed_over),
                Err(error) => passed_over.push(error),
            }
        }
    }
    (Device::cpu(), passed_over)
}

/// The ranks on one machine take its GPUs round-robin.
fn local_rank() -> usize {
    Launch::current().map_or(0, |launch| launch.local_rank)
}

pub(super) fn default_device() -> Device {
    static DEFAULT: LazyLock<Device> = LazyLock::new(|| match std::env::var_os("FERROFUSE_DEVICE") {
        Some(name) if !name.is_empty() => Device::named(&name.to_string_lossy()),
        _ => Device::best(),
    });
    DEFAULT.clone()
}

/// Sets how many threads the CPU's kernels use from now on. The default is one for each physical core.
pub fn set_threads(threads: usize) {
    ferrofuse_cpu::set_threads(threads);
}

impl GpuBackend {
    /// The first device, or under a launcher that of the local rank.
    fn device_of_rank(&self) -> Device {
        let hardware = || (self.list)().map_or(0, |found| count_hardware(&found));
        self.device(if local_rank() == 0 { 0 } else { local_rank() % hardware().max(1) })
    }

    /// Opens a device once for the whole process.
    fn device(&self, index: usize) -> Device {
        static OPENED: Mutex<Vec<Device>> = Mutex::new(Vec::new());
        let (name, mut opened) = (format!("{}:{index}", self.name), OPENED.lock());
        opened.iter().find(|device| device.to_string() == name).cloned().unwrap_or_else(|| {
            let explain = |error| Error::new(crate::ErrorKind::Device, format!("{name} cannot be used: {error}"));
            let device = Device::permanent(&name, (self.open)(index).map_err(explain));
            opened.push(device.clone());
            device
        })
    }
}

impl Device {
    /// The processor.
    pub fn cpu() -> Device {
        static CPU: LazyLock<Device> =
            LazyLock::new(|| Device::permanent("cpu", ferrofuse_cpu::open().map_err(Error::from)));
        CPU.clone()
    }

    /// An NVIDIA GPU. It needs the `cuda` feature.
    pub fn cuda(index: usize) -> Device {
        CUDA.device(index)
    }

    /// A Metal, Vulkan or DirectX adapter, hardware ones first. It needs the `wgpu` feature.
    pub fn wgpu(index: usize) -> Device {
        WGPU.device(index)
    }

    /// The reference interpreter: very slow, and what every back end is tested against.
    pub fn interpreter() -> Device {
        static INTERPRETER: LazyLock<Device> =
            LazyLock::new(|| Device::permanent("interpreter", Ok(Arc::new(Interpreter::new()))));
        INTERPRETER.clone()
    }

    /// The first CUDA device that can be used, else the first such hardware adapter of wgpu, else the CPU.
    ///
    /// Under `mpirun` or `srun` the search starts at the number of the local rank.
    pub fn best() -> Device {
        BEST.0.clone()
    }

    /// Why [`Device::best`] passed over GPUs that are in the machine, each with the remedy. Worth showing to a user.
    pub fn passed_over() -> &'static [Error] {
        &BEST.1
    }

    /// The device called `auto`, `cpu`, `cuda`, `cuda:N`, `wgpu`, `wgpu:N` or `interpreter`.
    ///
    /// For any other name it is a device that carries that error; `name.parse::<Device>()` returns it instead.
    pub fn named(name: &str) -> Device {
        name.parse().unwrap_or_else(|error| Device::new(name, Err(error)))
    }

    /// What each back end finds on this machine.
    pub fn backends() -> Vec<BackendStatus> {
        let cpu = Device::cpu();
        let cpu = BackendStatus { name: "cpu", devices: cpu.check().map(|()| vec![cpu.description().to_owned()]) };
        let gpus = [CUDA, WGPU].map(|gpus| {
            let descriptions =
                (gpus.list)().map(|found| found.into_iter().map(|adapter| adapter.description).collect());
            BackendStatus { name: gpus.name, devices: descriptions.map_err(Error::from) }
        });
        [cpu].into_iter().chain(gpus).collect()
    }
}

/// Fails for a name that no device can have. Whether the device is there is for [`Device::check`] to say.
impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Device> {
        let lowered = name.trim().to_lowercase();
        let (backend, index) = lowered.split_once(':').unwrap_or((&lowered, "0"));
        Ok(match (backend, index.parse()) {
            ("auto", Ok(0)) => Device::best(),
            ("cpu", Ok(0)) => Device::cpu(),
            ("cuda", _) if backend == lowered => CUDA.device_of_rank(),
            ("wgpu", _) if backend == lowered => WGPU.device_of_rank(),
            ("cuda", Ok(index)) => Device::cuda(index),
            ("wgpu", Ok(index)) => Device::wgpu(index),
            ("interpreter", Ok(0)) => Device::interpreter(),
            _ => bail!(Device, "there is no device called `{name}`: choose auto, cpu, cuda[:N] or wgpu[:N]"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_goes_on_to_the_next_device_and_says_why() {
        let without_libraries = GpuBackend {
            name: "first",
            is_likely: || true,
            list: || Err(BackendError::Unusable("install NVRTC".into())),
            open: |_| unreachable!(),
        };
        let one_of_two = GpuBackend {
            name: "second",
            is_likely: || true,
            list: || Ok(["old", "new"].map(|name| Adapter { description: name.into(), is_software: false }).into()),
            open: |index| match index {
                0 => Err(BackendError::Unusable("it is too old".into())),
                _ => Ok(Arc::new(Interpreter::new())),
            },
        };
        let (device, passed_over) = first_usable([without_libraries, one_of_two]);
        assert_eq!(device.to_string(), "second:1");
        let reasons: Vec<_> = passed_over.iter().map(Error::message).collect();
        assert_eq!(reasons, ["install NVRTC", "second:0 cannot be used: it is too old"]);
    }
}
