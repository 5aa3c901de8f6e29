//! An LRU cache that threads share.

use std::borrow::Borrow;
use std::hash::Hash;
use std::num::NonZero;

use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;

const CAPACITY: NonZero<usize> = NonZero::new(1024).unwrap();

pub(super) struct Cache<K, V>(Mutex<LruCache<K, V, FxBuildHasher>>);

impl<K: Eq + Hash, V> Default for Cache<K, V> {
    fn default() -> Self {
        Cache(Mutex::new(LruCache::with_hasher(CAPACITY, FxBuildHasher)))
    }
}

impl<K: Eq + Hash, V: Clone> Cache<K, V> {
    pub fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        self.0.lock().get(key).cloned()
    }

    pub fn insert(&self, key: K, value: V) {
        self.0.lock().put(key, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_what_is_in_use_and_drops_the_rest() {
        let (cache, count) = (Cache::default(), 5 * CAPACITY.get());
        for key in 0..count {
            cache.insert(key, 2 * key);
            assert_eq!(cache.get(&0), Some(0));
        }
        assert_eq!([1, count - 1].map(|key| cache.get(&key)), [None, Some(2 * count - 2)]);
        assert!(cache.0.lock().len() <= CAPACITY.get());
    }
}
