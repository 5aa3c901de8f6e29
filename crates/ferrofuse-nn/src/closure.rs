//! A function of the user's as a setting of a module.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ferrofuse::Array;

/// A function that equals only its clones, so that a compiled function traces again when it is given another.
#[derive(Clone)]
pub(crate) struct Closure {
    f: Arc<dyn Fn(&Array) -> Array + Send + Sync>,
    /// An address would not do: the next closure may get it once this one is dropped.
    id: u64,
}

impl Closure {
    pub fn new(f: impl Fn(&Array) -> Array + Send + Sync + 'static) -> Closure {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Closure { f: Arc::new(f), id: NEXT.fetch_add(1, Ordering::Relaxed) }
    }

    pub fn call(&self, x: &Array) -> Array {
        (self.f)(x)
    }
}

impl PartialEq for Closure {
    fn eq(&self, other: &Closure) -> bool {
        self.id == other.id
    }
}

impl fmt::Debug for Closure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "closure {}", self.id)
    }
}
