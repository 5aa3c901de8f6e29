//! The cache of machine code on disk.

use std::hash::{DefaultHasher, Hasher};
use std::io::Write;
use std::path::PathBuf;
use std::{env, fs, io};

use etcetera::BaseStrategy;

/// Cubins by the text that they were compiled from. A file that is missing, damaged or unwritable is a miss.
pub struct DiskCache {
    folder: Option<PathBuf>,
}

impl DiskCache {
    /// The cache under `FERROFUSE_CACHE`, or else in the user's cache folder.
    pub fn from_env() -> DiskCache {
        let root = match env::var_os("FERROFUSE_CACHE").filter(|value| !value.is_empty()) {
            Some(named) => Some(PathBuf::from(named)),
            None => etcetera::choose_base_strategy().ok().map(|user| user.cache_dir().join("ferrofuse")),
        };
        DiskCache { folder: root.map(|root| root.join("cuda")) }
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        let file = fs::read(self.folder.as_ref()?.join(file_name(key))).ok()?;
        let (checksum, rest) = file.split_first_chunk()?;
        let cubin = rest.strip_prefix(key.as_bytes())?;
        (u64::from_le_bytes(*checksum) == digest(cubin)).then(|| cubin.to_vec())
    }

    /// Writes the cubin's checksum, the key and the cubin to a file that appears whole or not at all.
    pub fn put(&self, key: &str, cubin: &[u8]) -> io::Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&[&digest(cubin).to_le_bytes(), key.as_bytes(), cubin].concat())?;
        file.persist(folder.join(file_name(key)))?;
        Ok(())
    }
}

fn file_name(key: &str) -> String {
    format!("{:016x}.kernel", digest(key.as_bytes()))
}

fn digest(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_damage_to_a_file_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let disk = DiskCache { folder: Some(folder.path().into()) };
        disk.put("source", b"machine code").unwrap();
        assert_eq!(disk.get("source").unwrap(), b"machine code");
        assert_eq!(disk.get("other source"), None);

        let path = folder.path().join(file_name("source"));
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped[..], &whole[..at]] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(disk.get("source"), None);
            }
        }
    }
}
