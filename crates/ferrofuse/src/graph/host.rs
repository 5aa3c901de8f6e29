//! The source of an array whose bytes stay on the host, or in a file, until it is evaluated.

use std::ops::Range;

use crate::{HostBytes, Result};

/// The row-major bytes of an [`Op::Host`](super::Op::Host).
pub(crate) trait HostSource: Send + Sync {
    /// All of them.
    fn fetch(&self) -> Result<HostBytes>;

    /// Fills each piece with the bytes from its offset on, and touches no others.
    fn read(&self, pieces: &mut [(usize, &mut [u8])]) -> Result<()>;

    /// Hints that a range will soon be read.
    fn prefetch(&self, _range: Range<usize>) {}
}

impl HostSource for HostBytes {
    fn fetch(&self) -> Result<HostBytes> {
        Ok(self.clone())
    }

    fn read(&self, pieces: &mut [(usize, &mut [u8])]) -> Result<()> {
        let bytes = (**self).as_ref();
        pieces.iter_mut().for_each(|(start, piece)| piece.copy_from_slice(&bytes[*start..][..piece.len()]));
        Ok(())
    }
}
