//! What the scheduler asks of the device.

use super::RequestId;

pub(super) enum Work {
    CopyPage {
        from: usize,
        to: usize,
    },
    CopySlot {
        from: usize,
        to: usize,
    },
    ClearPages(Vec<usize>),
    /// One token for each of several sequences, or several tokens for one.
    Pass(Vec<Row>),
    /// In place of a pass, for a prompt that is cached whole: the hidden state that was kept with `page`.
    Recall {
        row: Row,
        page: usize,
    },
}

/// One sequence's part in a pass.
pub(super) struct Row {
    pub id: RequestId,
    pub lane: usize,
    /// Empty for the token that the device chose last in this lane.
    pub tokens: Vec<u32>,
    /// The sequence's length with them.
    pub length: usize,
    pub prompt_length: usize,
    pub pages: Vec<usize>,
    /// Whether the sequence ends here, so that its next token is to be chosen.
    pub is_last: bool,
}

impl Row {
    /// If the reply starts after this row, the page in which the prompt ends. Such a row has a pass to itself.
    pub fn prompt_end(&self) -> Option<usize> {
        self.pages.last().copied().filter(|_| self.is_last && self.length == self.prompt_length)
    }
}
