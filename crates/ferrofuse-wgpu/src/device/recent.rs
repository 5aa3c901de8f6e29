//! A bounded cache that keeps what was used most recently.

use std::borrow::Borrow;
use std::hash::Hash;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

/// The entries of one generation. A cache holds at most two.
const GENERATION: usize = 512;

/// Entries are made in the young generation and move back there when used. When it is full, the old one is dropped.
pub(super) struct Recent<K, V> {
    young_and_old: Mutex<[FxHashMap<K, V>; 2]>,
}

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Recent { young_and_old: Mutex::default() }
    }
}

impl<K: Eq + Hash, V: Clone> Recent<K, V> {
    pub fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let mut generations = self.young_and_old.lock();
        if let Some(value) = generations[0].get(key) {
            return Some(value.clone());
        }
        let (key, value) = generations[1].remove_entry(key)?;
        drop(generations);
        self.insert(key, value.clone());
        Some(value)
    }

    pub fn insert(&self, key: K, value: V) {
        let [young, old] = &mut *self.young_and_old.lock();
        if young.len() >= GENERATION {
            *old = std::mem::take(young);
        }
        young.insert(key, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_what_is_in_use_and_drops_the_rest() {
        let cache = Recent::default();
        for key in 0..10 * GENERATION {
            cache.insert(key, 2 * key);
            assert_eq!(cache.get(&0), Some(0));
        }
        assert_eq!([1, 10 * GENERATION - 1].map(|key| cache.get(&key)), [None, Some(20 * GENERATION - 2)]);
        assert!(cache.young_and_old.lock().iter().all(|generation| generation.len() <= GENERATION));
    }
}
