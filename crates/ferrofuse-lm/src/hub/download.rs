//! A file's bytes: a range of them, or all, resumed and checked against the file's hash.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::ops::Range;
use std::path::Path;

use ring::digest;
use ureq::http::{Method, StatusCode};

use super::api::RemoteFile;
use super::client::Client;
use super::{Event, is_hash};
use crate::{Error, Result};

/// A transfer is given up after this many connections in a row that each brought less than `MIN_PROGRESS_BYTES`.
const ATTEMPTS: usize = 3;
const MIN_PROGRESS_BYTES: u64 = 1 << 20;
const BUFFER_BYTES: usize = 1 << 18;

impl Client {
    /// Completes the file at `path`, which holds the start of `file` or nothing. On success it is whole and undamaged.
    pub fn download(&self, file: &RemoteFile, path: &Path) -> Result<()> {
        let on_disk = |error: io::Error| Error::file(path, error);
        let mut partial = File::options().write(true).create(true).truncate(false).open(path).map_err(on_disk)?;
        let mut damaged = 0;
        loop {
            let mut done = partial.seek(io::SeekFrom::End(0)).map_err(on_disk)?;
            let progress = |done| (self.observer)(Event::Progress { file: &file.name, done, total: file.size });
            progress(done);
            self.transfer(file, done..file.size, &mut |bytes| {
                partial.write_all(bytes).map_err(on_disk)?;
                done += bytes.len() as u64;
                progress(done);
                Ok(())
            })?;
            if is_intact(path, file.size, &file.etag).map_err(on_disk)? {
                return partial.sync_all().map_err(on_disk);
            }
            partial.set_len(0).map_err(on_disk)?;
            damaged += 1;
            if damaged == ATTEMPTS {
                return Err(Error::Hub("the bytes that arrived are not those that the Hub announced".to_owned()));
            }
        }
    }

    /// The bytes of a range, as far as the file has them.
    pub fn read(&self, file: &RemoteFile, range: Range<u64>) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        self.transfer(file, range.start..range.end.min(file.size), &mut |bytes| {
            all.extend_from_slice(bytes);
            Ok(())
        })?;
        Ok(all)
    }

    /// Gives `sink` the bytes of a range in order, and resumes where a connection breaks.
    fn transfer(
        &self,
        file: &RemoteFile,
        mut rest: Range<u64>,
        sink: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut failures = 0;
        while !rest.is_empty() {
            let start = rest.start;
            let response = self.send(&Method::GET, &file.url, Some(&rest).filter(|rest| **rest != (0..file.size)))?;
            // A server may ignore the range, and send the whole file.
            let mut unwanted = if response.status() == StatusCode::PARTIAL_CONTENT { 0 } else { start };
            let body = response.into_body().into_reader().take(unwanted + (rest.end - start));
            let mut body = BufReader::with_capacity(BUFFER_BYTES, body);
            let cause = loop {
                let bytes = match body.fill_buf() {
                    Ok([]) => break "the reply ended".to_owned(),
                    Ok(bytes) => bytes,
                    Err(error) => break error.to_string(),
                };
                let (count, skipped) = (bytes.len(), unwanted.min(bytes.len() as u64));
                sink(&bytes[skipped as usize..])?;
                unwanted -= skipped;
                rest.start += count as u64 - skipped;
                body.consume(count);
            };
            failures = if rest.start - start >= MIN_PROGRESS_BYTES { 0 } else { failures + 1 };
            if !rest.is_empty() && failures == ATTEMPTS {
                let problem = format!("the download broke off at byte {} of {}: {cause}", rest.start, file.size);
                return Err(Error::Hub(format!("{problem}; run the command again to resume it")));
            }
        }
        Ok(())
    }
}

/// Whether a file has this size, and the hash in an ETag. A mirror's ETag may be no hash, and then the size must do.
pub(super) fn is_intact(path: &Path, size: u64, etag: &str) -> io::Result<bool> {
    let mut file = File::open(path)?;
    if file.metadata()?.len() != size {
        return Ok(false);
    }
    let mut hash = if is_hash(etag, 2 * digest::SHA256_OUTPUT_LEN) {
        digest::Context::new(&digest::SHA256)
    } else if is_hash(etag, 2 * digest::SHA1_OUTPUT_LEN) {
        let mut git_object = digest::Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY);
        git_object.update(format!("blob {size}\0").as_bytes());
        git_object
    } else {
        return Ok(true);
    };
    let mut block = vec![0; BUFFER_BYTES];
    while let count @ 1.. = file.read(&mut block)? {
        hash.update(&block[..count]);
    }
    Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>() == etag)
}
