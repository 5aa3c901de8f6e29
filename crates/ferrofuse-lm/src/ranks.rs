//! Control messages between rank 0 and the other ranks, as JSON.

use std::sync::{Mutex, MutexGuard, PoisonError};

use ferrofuse::distributed::Group;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// The ranks that hold one model. When rank 0 drops this, the others stop following.
pub(crate) struct Ranks {
    group: Group,
    lock: Mutex<()>,
}

impl Ranks {
    pub const NO_DRAFTS: &str = "a model on several ranks cannot verify drafts; use --draft none";

    pub fn new(group: &Group) -> Ranks {
        Ranks { group: group.clone(), lock: Mutex::new(()) }
    }

    pub fn group(&self) -> &Group {
        &self.group
    }

    /// Keeps other threads' messages and collectives from interleaving with this thread's.
    pub fn lock(&self) -> MutexGuard<'_, ()> {
        self.lock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// On rank 0, sends a message to all other ranks. On those it does nothing.
    pub fn broadcast(&self, message: &impl Serialize) {
        if self.group.rank() == 0 {
            self.group.broadcast_bytes(&encode(message), 0);
        }
    }

    /// Waits for rank 0's next message. An empty one means that no more will come, and gives [`Error::Stopped`].
    pub fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        decode(&self.group.broadcast_bytes(&[], 0))
    }

    /// Every rank's value, in the order of the ranks. Every rank must call it.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, own: &T) -> Result<Vec<T>> {
        let own = encode(own);
        (0..self.group.size()).map(|root| decode(&self.group.broadcast_bytes(&own, root))).collect()
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        if self.group.rank() == 0 {
            self.group.broadcast_bytes(&[], 0);
        }
    }
}

fn encode(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("messages are plain data")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    if bytes.is_empty() {
        return Err(Error::Stopped);
    }
    let problem = |error| Error::Invalid(format!("another rank runs another program or release ({error})"));
    serde_json::from_slice(bytes).map_err(problem)
}
