//! A bounded cache in memory, and the cache of machine code on disk.

use std::borrow::Borrow;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::PathBuf;
use std::{env, fs, io, mem};

use rustc_hash::FxHashMap;

/// A map that keeps the entries that were used last: at least `limit` of them, and at most twice as many.
pub struct Recent<K, V> {
    limit: usize,
    young: FxHashMap<K, V>,
    old: FxHashMap<K, V>,
}

/// Cubins by the text that they were compiled from. A file that is missing, damaged or unwritable is a miss.
pub struct Disk {
    folder: Option<PathBuf>,
}

impl<K: Hash + Eq, V: Clone> Recent<K, V> {
    pub fn new(limit: usize) -> Self {
        Recent { limit, young: FxHashMap::default(), old: FxHashMap::default() }
    }

    pub fn get<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        if let Some(value) = self.young.get(key) {
            return Some(value.clone());
        }
        let (key, value) = self.old.remove_entry(key)?;
        self.insert(key, value.clone());
        Some(value)
    }

    pub fn insert(&mut self, key: K, value: V) {
        if self.young.len() >= self.limit {
            self.old = mem::take(&mut self.young);
        }
        self.young.insert(key, value);
    }
}

impl Disk {
    /// The cache under `FERROFUSE_CACHE`, or else in the user's cache folder.
    pub fn usual() -> Disk {
        let named = |variable| env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
        let user = || named("XDG_CACHE_HOME").or(named("LOCALAPPDATA")).or(env::home_dir().map(|at| at.join(".cache")));
        let root = named("FERROFUSE_CACHE").or_else(|| Some(user()?.join("ferrofuse")));
        Disk { folder: root.map(|root| root.join("cuda")) }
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
    fn memory_is_bounded_and_keeps_what_is_used() {
        let mut cache = Recent::new(4);
        for key in 0..100 {
            cache.insert(key, key);
            assert_eq!(cache.get(&0), Some(0));
        }
        assert!(cache.young.len() + cache.old.len() <= 8);
        assert_eq!((cache.get(&1), cache.get(&99)), (None, Some(99)));
    }

    #[test]
    fn any_damage_to_a_file_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk { folder: Some(folder.path().into()) };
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
