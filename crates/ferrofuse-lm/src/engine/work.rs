//! What the scheduler asks of the device.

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
    /// Gives a lane the recurrent state of a snapshot, or an empty one.
    Resume {
        lane: usize,
        snapshot: Option<usize>,
    },
    Snapshot {
        lane: usize,
        snapshot: usize,
    },
    /// One token for each of the `replies`, and any number for each of the `prompts`. No sequence is in it twice.
    Read {
        replies: Vec<Row>,
        prompts: Vec<Row>,
    },
    /// The last token and the draft of each reply. Their sequences move on only as those are accepted.
    Verify(Vec<Row>),
    /// In place of a pass, for a prompt that is cached whole: the hidden state that was kept with `page`.
    Recall {
        row: Row,
        page: usize,
    },
}

/// One sequence's part in a step.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Row {
    #[serde(skip)]
    pub id: RequestId,
    pub lane: usize,
    /// Empty for the token that the device chose last in this lane.
    pub tokens: Vec<u32>,
    /// The sequence's length with them.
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
    /// More of its sequence is read.
    #[default]
    Read,
    /// The next token is chosen.
    Choose,
    /// Its request ends without a token.
    Finish,
}

impl Row {
    /// If the prompt ends with this row, the page in which it does.
    pub fn prompt_end(&self) -> Option<usize> {
        self.pages.last().copied().filter(|_| self.then != Then::Read && self.length == self.prompt_length)
    }

    /// Whether this is `before` with one more token, on the same pages.
    pub fn follows(&self, before: &Row) -> bool {
        (self.id, self.lane, self.length) == (before.id, before.lane, before.length + 1)
            && (&self.pages, &self.window_pages) == (&before.pages, &before.window_pages)
    }
}
