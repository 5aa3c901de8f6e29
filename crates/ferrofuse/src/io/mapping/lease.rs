//! Linux maps a file under a read lease (see `fcntl(2)`), which makes a writer wait until the holder releases it.
//!
//! When one waits, each mapped part is replaced by a copy at the same address, and then the writer may go on.

use std::ffi::c_int;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use memmap2::{Mmap, MmapOptions};
use parking_lot::Mutex;

use crate::HostBytes;
use crate::io::tensor_file::TensorFile;

/// How often leases are polled. A library must not install a handler for the signal that reports a writer.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The kernel breaks the lease after 45 seconds (`fs.lease-break-time`), so a copy is given up well before.
const COPY_TIMEOUT: Duration = Duration::from_secs(30);
/// From `<fcntl.h>`: chooses that signal.
const F_SETSIG: c_int = 10;

/// The files under a lease. The watching thread runs while there are any.
static LEASED: Mutex<Vec<Weak<TensorFile>>> = Mutex::new(Vec::new());

#[derive(Default)]
pub(in crate::io) struct Mapper(Mutex<Lease>);

#[derive(Default)]
enum Lease {
    #[default]
    Untried,
    /// It lasts until the file is closed or a writer comes, and guards these parts.
    Held(Vec<Weak<Part>>),
    Unavailable,
}

struct Part {
    /// From the start of the page in which `range` starts.
    map: Mmap,
    range: Range<usize>,
    _file: Arc<TensorFile>,
}

impl Mapper {
    /// A range of the file in place, unless there is no lease to be had, as on another user's file.
    pub fn map(&self, file: &Arc<TensorFile>, range: Range<usize>) -> io::Result<Option<HostBytes>> {
        let mut lease = self.0.lock();
        if let Lease::Untried = *lease {
            *lease = if take_lease(file).is_ok() { Lease::Held(Vec::new()) } else { Lease::Unavailable };
        }
        let Lease::Held(parts) = &mut *lease else { return Ok(None) };
        file.check_unchanged()?;
        // SAFETY: the call has no preconditions.
        let start = range.start - range.start % unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        // SAFETY: nobody writes to the file while the lease lasts, and it is given up only after the part was copied.
        let map = unsafe { MmapOptions::new().offset(start as u64).len(range.end - start).map(&*file.file.lock()) }?;
        let part = Arc::new(Part { map, range, _file: file.clone() });
        parts.push(Arc::downgrade(&part));
        Ok(Some(part))
    }
}

impl Part {
    /// Replaces the file's pages by private ones with the same bytes, while other threads go on reading.
    fn detach(&self, file: &TensorFile) -> io::Result<()> {
        let length = self.map.len();
        let mut copy = file.read_pages(self.range.end - length..self.range.end)?;
        let (from, to) = (copy.as_mut_ptr().cast(), self.map.as_ptr().cast_mut());
        // SAFETY: both are whole mappings of this length with the same bytes, and the kernel replaces one atomically.
        let moved = unsafe { libc::mremap(from, length, length, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, to) };
        if moved == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // Its pages now belong to `self.map`.
        std::mem::forget(copy);
        Ok(())
    }
}

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        &self.map[self.map.len() - self.range.len()..]
    }
}

/// Starts to bring bytes of a file into the page cache. It is only advice, so it cannot fail.
pub(in crate::io) fn prefetch(file: &TensorFile, start: usize, length: usize) {
    let (start, length) = (start as libc::off_t, length as libc::off_t);
    // SAFETY: the file is open, and the call touches no memory of this process.
    unsafe { libc::posix_fadvise(file.file.lock().as_raw_fd(), start, length, libc::POSIX_FADV_WILLNEED) };
}

fn take_lease(file: &Arc<TensorFile>) -> io::Result<()> {
    // A lease is granted there, but does not block writers on the server's side.
    if is_on_fuse(file) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let mut leased = LEASED.lock();
    if leased.is_empty() {
        std::thread::Builder::new().name("file leases".to_owned()).spawn(watch)?;
    }
    leased.push(Arc::downgrade(file));
    // A lease makes this process the owner, who is signalled when a writer comes. Until that is undone, the signal is
    // one that is ignored by default, since the usual one ends the process.
    fcntl(file, F_SETSIG, libc::SIGURG)?;
    fcntl(file, libc::F_SETLEASE, libc::F_RDLCK)?;
    // The lease is held whatever this answers, and must be watched.
    drop(fcntl(file, libc::F_SETOWN, 0));
    Ok(())
}

fn watch() {
    let mut polled = Instant::now();
    loop {
        std::thread::sleep(POLL_INTERVAL);
        let files: Vec<Arc<TensorFile>> = {
            let mut leased = LEASED.lock();
            leased.retain(|file| file.strong_count() > 0);
            if leased.is_empty() {
                return;
            }
            leased.iter().filter_map(Weak::upgrade).collect()
        };
        let was_suspended = polled.elapsed() > COPY_TIMEOUT;
        polled = Instant::now();
        for file in files {
            if let Err(error) = yield_to_writer(&file, polled, was_suspended) {
                // Arrays that must never change are about to, and no caller is there to be told.
                let _ = writeln!(io::stderr(), "error: cannot keep the tensors of {}: {error}", file.path.display());
                std::process::exit(1);
            }
        }
    }
}

/// If a writer waits for the file, copies its mapped parts one at a time and gives up the lease.
fn yield_to_writer(file: &TensorFile, polled: Instant, was_suspended: bool) -> io::Result<()> {
    let mut lease = file.mapper.0.lock();
    let Lease::Held(parts) = &*lease else { return Ok(()) };
    if fcntl(file, libc::F_GETLEASE, 0)? == libc::F_RDLCK {
        return Ok(());
    }
    let parts: Vec<Arc<Part>> = parts.iter().filter_map(Weak::upgrade).collect();
    if was_suspended && !parts.is_empty() {
        // The writer may have finished already, and other threads would compute with its bytes during the copy.
        file.check_unchanged()?;
    }
    for part in &parts {
        if polled.elapsed() > COPY_TIMEOUT {
            return Err(io::Error::other("another program is about to write to it, and copying them takes too long"));
        }
        part.detach(file)?;
    }
    *lease = Lease::Unavailable;
    // The kernel may have taken the lease away, as from a process that was suspended.
    let was_in_time = fcntl(file, libc::F_SETLEASE, libc::F_UNLCK).is_ok();
    if was_in_time || parts.is_empty() { Ok(()) } else { file.check_unchanged() }
}

fn fcntl(file: &TensorFile, command: c_int, argument: c_int) -> io::Result<c_int> {
    // SAFETY: the file is open, and every command of this module takes an integer.
    match unsafe { libc::fcntl(file.file.lock().as_raw_fd(), command, argument) } {
        -1 => Err(io::Error::last_os_error()),
        answer => Ok(answer),
    }
}

fn is_on_fuse(file: &TensorFile) -> bool {
    let mut system = MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: the file is open, and the call fills `system` if it returns 0.
    unsafe {
        libc::fstatfs(file.file.lock().as_raw_fd(), system.as_mut_ptr()) == 0
            && i128::from(system.assume_init().f_type) == i128::from(libc::FUSE_SUPER_MAGIC)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_signals_nobody() {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let file = TensorFile::new(&path, std::fs::File::open(&path).unwrap()).unwrap();
        take_lease(&file).unwrap();
        assert_eq!(fcntl(&file, libc::F_GETLEASE, 0).unwrap(), libc::F_RDLCK);
        assert_eq!(fcntl(&file, libc::F_GETOWN, 0).unwrap(), 0);
    }
}
