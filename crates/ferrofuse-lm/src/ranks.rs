//! The messages between rank 0 and the others, as JSON.

use std::sync::{Mutex, MutexGuard, PoisonError};

use ferrofuse::distributed::Group;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// The ranks that hold one model. When rank 0 drops this, the others stop following.
pub(crate) struct Ranks {
    group: Group,
    turn: Mutex<()>,
}

impl Ranks {
    pub const NO_DRAFTS: &str = "a model on several ranks cannot verify drafts; use --draft none";

    pub fn new(group: &Group) -> Ranks {
        Ranks { group: group.clone(), turn: Mutex::new(()) }
    }

    pub fn group(&self) -> &Group {
        &self.group
    }

    /// Keeps other threads' messages and passes from coming between those of this one.
    pub fn turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// On rank 0, sends the others a message. On those it does nothing.
    pub fn tell(&self, message: &impl Serialize) {
        if self.group.rank() == 0 {
            self.group.broadcast_bytes(&encode(message), 0);
        }
    }

    /// Waits for the next message of rank 0. It is [`Error::Stopped`] if none will come.
    pub fn listen<T: DeserializeOwned>(&self) -> Result<T> {
        decode(&self.group.broadcast_bytes(&[], 0))
    }

    /// Each rank's value. All call it.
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
