//! The few functions of MPI that are used, from Open MPI or from a library with MPICH's ABI.
//!
//! MPI only moves bytes. Each transfer is started and then polled, so that one lock can cover all calls and a waiting
//! rank can give up its core.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::time::Duration;

use parking_lot::Mutex;

use super::library::Library;
use crate::Result;
use crate::error::ensure;

/// The most bytes that go from one rank to another at once: MPI counts in a C `int`.
const MAX_BYTES: usize = c_int::MAX as usize;

/// `MPI_COMM_WORLD`, `MPI_BYTE` and `MPI_ERRORS_RETURN` are addresses in Open MPI, and numbers in MPICH.
const OPEN_MPI_HANDLES: [&str; 3] = ["ompi_mpi_comm_world", "ompi_mpi_byte", "ompi_mpi_errors_return"];
const MPICH_HANDLES: [Handle; 3] = [0x4400_0000, 0x4c00_010d, 0x5400_0001];
const THREAD_SERIALIZED: c_int = 2;
/// More than `MPI_MAX_PROCESSOR_NAME` and `MPI_MAX_ERROR_STRING` of either.
const TEXT_BYTES: usize = 2048;

/// A pointer in Open MPI and an `int` in MPICH. A 64-bit, little-endian machine passes both alike.
type Handle = usize;
/// Room for either's `MPI_Status`.
type Status = [usize; 8];

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Api {
            $($name: unsafe extern "C" fn($($parameter),*) -> c_int,)*
        }

        impl Api {
            fn load(library: &Library) -> Result<Api> {
                Ok(Api {
                    // SAFETY: these are the signatures of the MPI standard, and the library is never unloaded.
                    $($name: unsafe {
                        type Function = unsafe extern "C" fn($($parameter),*) -> c_int;
                        std::mem::transmute::<*mut c_void, Function>(library.symbol(stringify!($name))?)
                    },)*
                })
            }
        }
    };
}

functions! {
    MPI_Init_thread(*mut c_int, *mut c_void, c_int, *mut c_int);
    MPI_Finalize();
    MPI_Get_processor_name(*mut c_char, *mut c_int);
    MPI_Error_string(c_int, *mut c_char, *mut c_int);
    MPI_Comm_set_errhandler(Handle, Handle);
    MPI_Comm_rank(Handle, *mut c_int);
    MPI_Comm_size(Handle, *mut c_int);
    MPI_Comm_split(Handle, c_int, c_int, *mut Handle);
    MPI_Isend(*const u8, c_int, Handle, c_int, c_int, Handle, *mut Handle);
    MPI_Irecv(*mut u8, c_int, Handle, c_int, c_int, Handle, *mut Handle);
    MPI_Iprobe(c_int, c_int, Handle, *mut c_int, *mut Status);
    MPI_Get_count(*const Status, Handle, *mut c_int);
    MPI_Ibcast(*mut u8, c_int, Handle, c_int, Handle, *mut Handle);
    MPI_Iallgather(*const u8, c_int, Handle, *mut u8, c_int, Handle, Handle, *mut Handle);
    MPI_Ialltoall(*const u8, c_int, Handle, *mut u8, c_int, Handle, Handle, *mut Handle);
    MPI_Test(*mut Handle, *mut c_int, *mut Status);
}

struct Mpi {
    api: Mutex<Api>,
    byte: Handle,
}

/// A communicator. A transfer that fails may still refer to its buffers, so the process must then end.
#[derive(Clone, Copy)]
pub(super) struct Comm {
    mpi: &'static Mpi,
    handle: Handle,
    pub rank: usize,
    pub size: usize,
}

/// Messages of different tags do not wait for each other.
#[derive(Clone, Copy)]
pub(super) enum Tag {
    Array,
    Bytes,
    Watchdog,
}

/// Called between two polls. It must not unwind.
pub(super) type Pause<'a> = &'a mut dyn FnMut();

/// A non-blocking send. Its buffer is leaked unless the send is seen to complete, since MPI may still read it.
pub(super) struct PendingSend {
    request: Handle,
    bytes: Vec<u8>,
}

impl Mpi {
    fn call(&self, call: impl FnOnce(&Api) -> c_int) -> Result<()> {
        let api = self.api.lock();
        let code = call(&api);
        // SAFETY: the buffer holds any of MPI's messages.
        let explain = |text, length| unsafe { (api.MPI_Error_string)(code, text, length) };
        ensure!(code == 0, Device, "MPI failed: {}", text(explain));
        Ok(())
    }

    fn comm(&'static self, handle: Handle) -> Result<Comm> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the communicator is alive, and the pointer is to a live integer.
        self.call(|api| unsafe { (api.MPI_Comm_rank)(handle, &mut rank) })?;
        // SAFETY: as above.
        self.call(|api| unsafe { (api.MPI_Comm_size)(handle, &mut size) })?;
        Ok(Comm { mpi: self, handle, rank: rank as usize, size: size as usize })
    }

    fn is_done(&self, request: &mut Handle) -> Result<bool> {
        let (mut done, mut status) = (0, Status::default());
        // SAFETY: the request is one that was started, or the null request that this call left.
        self.call(|api| unsafe { (api.MPI_Test)(request, &mut done, &mut status) }).map(|()| done != 0)
    }

    /// Starts a transfer and waits for its end, so that its buffers are only borrowed.
    fn transfer(&self, pause: Pause, start: impl FnOnce(&Api, *mut Handle) -> c_int) -> Result<()> {
        let mut request = 0;
        self.call(|api| start(api, &raw mut request))?;
        while !self.is_done(&mut request)? {
            pause();
        }
        Ok(())
    }
}

impl Comm {
    /// Loads and starts MPI. A process can do that once.
    pub fn world() -> Result<Comm> {
        let library = Library::find()?;
        let api = Api::load(&library)?;
        let address = |name| library.symbol(name).ok().map(|symbol| symbol.expose_provenance());
        let [world, byte, errors_return] = match OPEN_MPI_HANDLES.map(address) {
            [Some(world), Some(byte), Some(errors_return)] => [world, byte, errors_return],
            _ => MPICH_HANDLES,
        };
        let mpi: &Mpi = Box::leak(Box::new(Mpi { api: Mutex::new(api), byte }));
        let mut level = 0;
        // SAFETY: the standard lets the program's arguments be null.
        mpi.call(|api| unsafe { (api.MPI_Init_thread)(null_mut(), null_mut(), THREAD_SERIALIZED, &mut level) })?;
        ensure!(level >= THREAD_SERIALIZED, Device, "this MPI library was built without support for threads");
        // SAFETY: both handles are the library's own.
        mpi.call(|api| unsafe { (api.MPI_Comm_set_errhandler)(world, errors_return) })?;
        mpi.comm(world)
    }

    /// Ends MPI. Any later call blocks.
    pub fn finalize(&self) {
        let api = self.mpi.api.lock();
        // SAFETY: MPI was started, and the lock keeps all later calls out.
        unsafe { (api.MPI_Finalize)() };
        std::mem::forget(api);
    }

    /// Whether no other thread is inside MPI, or it comes out within `timeout`.
    pub fn is_free_within(&self, timeout: Duration) -> bool {
        self.mpi.api.try_lock_for(timeout).is_some()
    }

    pub fn host_name(&self) -> String {
        let api = self.mpi.api.lock();
        // SAFETY: the buffer holds any name.
        text(|name, length| unsafe { (api.MPI_Get_processor_name)(name, length) })
    }

    /// It holds the lock until all ranks have called it, so they should synchronise just before.
    pub fn split(&self, color: usize, key: usize) -> Result<Comm> {
        let mut handle = 0;
        // SAFETY: the communicator is alive, and the pointer is to a live handle.
        self.mpi.call(|api| unsafe { (api.MPI_Comm_split)(self.handle, color as c_int, key as c_int, &mut handle) })?;
        self.mpi.comm(handle)
    }

    /// Fills `all` with each rank's `own` bytes.
    pub fn all_gather(&self, own: &[u8], all: &mut [u8], pause: Pause) -> Result<()> {
        assert_eq!(own.len() * self.size, all.len());
        let (count, byte) = (count(own.len())?, self.mpi.byte);
        // SAFETY: the lengths were checked, and both buffers outlive the transfer.
        self.mpi.transfer(pause, |api, request| unsafe {
            (api.MPI_Iallgather)(own.as_ptr(), count, byte, all.as_mut_ptr(), count, byte, self.handle, request)
        })
    }

    /// Gives each rank its equal part of `own`, and fills `received` with theirs.
    pub fn all_to_all(&self, own: &[u8], received: &mut [u8], pause: Pause) -> Result<()> {
        assert_eq!(own.len(), received.len());
        let (count, byte) = (count(own.len() / self.size)?, self.mpi.byte);
        // SAFETY: the lengths were checked, and both buffers outlive the transfer.
        self.mpi.transfer(pause, |api, request| unsafe {
            (api.MPI_Ialltoall)(own.as_ptr(), count, byte, received.as_mut_ptr(), count, byte, self.handle, request)
        })
    }

    pub fn broadcast(&self, bytes: &mut [u8], root: usize, pause: Pause) -> Result<()> {
        let (count, byte) = (count(bytes.len())?, self.mpi.byte);
        // SAFETY: the buffer has this length, and outlives the transfer.
        self.mpi.transfer(pause, |api, request| unsafe {
            (api.MPI_Ibcast)(bytes.as_mut_ptr(), count, byte, root as c_int, self.handle, request)
        })
    }

    pub fn send(&self, bytes: &[u8], to: usize, tag: Tag, pause: Pause) -> Result<()> {
        let (count, byte) = (count(bytes.len())?, self.mpi.byte);
        // SAFETY: the buffer has this length, and outlives the transfer.
        self.mpi.transfer(pause, |api, request| unsafe {
            (api.MPI_Isend)(bytes.as_ptr(), count, byte, to as c_int, tag as c_int, self.handle, request)
        })
    }

    /// A non-blocking send.
    pub fn start_send(&self, bytes: Vec<u8>, to: usize, tag: Tag) -> Result<PendingSend> {
        let (count, byte, mut request) = (count(bytes.len())?, self.mpi.byte, 0);
        // SAFETY: the buffer has this length, and is freed only once the transfer has ended.
        self.mpi.call(|api| unsafe {
            (api.MPI_Isend)(bytes.as_ptr(), count, byte, to as c_int, tag as c_int, self.handle, &mut request)
        })?;
        Ok(PendingSend { request, bytes })
    }

    pub fn is_sent(&self, pending: &mut PendingSend) -> Result<bool> {
        let is_sent = self.mpi.is_done(&mut pending.request)?;
        if is_sent {
            pending.bytes = Vec::new();
        }
        Ok(is_sent)
    }

    /// The length of the next message from a rank, if one has arrived.
    pub fn probe(&self, from: usize, tag: Tag) -> Result<Option<usize>> {
        let (mut found, mut status, mut length) = (0, Status::default(), 0);
        let (from, tag) = (from as c_int, tag as c_int);
        // SAFETY: the pointers are to live objects.
        self.mpi.call(|api| unsafe { (api.MPI_Iprobe)(from, tag, self.handle, &mut found, &mut status) })?;
        if found == 0 {
            return Ok(None);
        }
        // SAFETY: the status is that of a message.
        self.mpi.call(|api| unsafe { (api.MPI_Get_count)(&status, self.mpi.byte, &mut length) })?;
        Ok(Some(length as usize))
    }

    pub fn receive(&self, into: &mut [u8], from: usize, tag: Tag, pause: Pause) -> Result<()> {
        let (count, byte) = (count(into.len())?, self.mpi.byte);
        // SAFETY: the buffer has this length, and outlives the transfer.
        self.mpi.transfer(pause, |api, request| unsafe {
            (api.MPI_Irecv)(into.as_mut_ptr(), count, byte, from as c_int, tag as c_int, self.handle, request)
        })
    }
}

impl Drop for PendingSend {
    fn drop(&mut self) {
        std::mem::forget(std::mem::take(&mut self.bytes));
    }
}

fn count(bytes: usize) -> Result<c_int> {
    ensure!(bytes <= MAX_BYTES, Size, "MPI moves less than 2 GiB at once, and these are {bytes} bytes");
    Ok(bytes as c_int)
}

/// What a function writes into a buffer, given that and a place for the length.
fn text(write: impl FnOnce(*mut c_char, *mut c_int) -> c_int) -> String {
    let (mut bytes, mut length) = ([0u8; TEXT_BYTES], 0);
    write(bytes.as_mut_ptr().cast(), &raw mut length);
    String::from_utf8_lossy(&bytes[..length.clamp(0, TEXT_BYTES as c_int) as usize]).into_owned()
}
