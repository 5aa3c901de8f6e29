//! The scheduler's output: the work that the device does in a step.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::images::RowImages;
use super::request::RequestId;
use crate::cache::Pool;

#[derive(Serialize, Deserialize)]
pub(super) enum Work {
    CopyPage {
        pool: Pool,
        from: usize,
        to: usize,
    },
    ClearPages(Pool, Vec<usize>),
    /// Resets a slot's recurrent state to a snapshot, or to zeros.
    Resume {
        slot: usize,
        snapshot: Option<usize>,
    },
    Snapshot {
        slot: usize,
        snapshot: usize,
    },
    /// Forward passes: one token for each of the `decodes`, and any number for each of the `prefills`. No sequence
    /// occurs twice.
    Forward {
        decodes: Vec<Row>,
        prefills: Vec<Row>,
    },
    /// A round of speculation over each sequence's last token and its draft. Sequences advance only as tokens are
    /// accepted.
    Verify(Vec<Row>),
    /// Replaces the pass of a prompt that is cached whole: the hidden state that is stored for `page`.
    Recall {
        row: Row,
        page: usize,
    },
}

/// One sequence's share of a step.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Row {
    #[serde(skip)]
    pub id: RequestId,
    pub slot: usize,
    /// Empty for a decode whose token is still in flight: the device then takes the last one sampled in this slot.
    pub tokens: Vec<u32>,
    /// The sequence's length including these tokens.
    pub length: usize,
    pub prompt_length: usize,
    pub pages: Vec<usize>,
    /// Empty if no layer has a window.
    pub window_pages: Vec<usize>,
    /// The positions whose hidden states are to be scored, pooled or turned into logits.
    pub readout: Range<usize>,
    #[serde(skip)]
    pub images: RowImages,
    pub then: Then,
}

/// What follows a row.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum Then {
    /// More of its sequence is prefilled.
    #[default]
    Continue,
    /// The next token is sampled.
    Sample,
    /// Its request ends without a token.
    Finish,
}

impl Row {
    /// If the prompt ends with this row, the page in which it does.
    pub fn prompt_end(&self) -> Option<usize> {
        self.pages.last().copied().filter(|_| self.then != Then::Continue && self.length == self.prompt_length)
    }

    /// Whether this is `before` with one more token, on the same pages.
    pub fn follows(&self, before: &Row) -> bool {
        (self.id, self.slot, self.length) == (before.id, before.slot, before.length + 1)
            && (&self.pages, &self.window_pages) == (&before.pages, &before.window_pages)
    }
}
