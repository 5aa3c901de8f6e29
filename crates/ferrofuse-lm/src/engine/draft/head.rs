//! Drafts with the model's own multi-token prediction head, a token at a time.
//!
//! The head writes to the pages that the draft will take. So a draft is first given its room, and filled in here.

use ferrofuse::{Array, compile_stateful};

use crate::Result;
use crate::engine::Engine;
use crate::engine::choose::Choice;
use crate::engine::packing::Segment;
use crate::engine::runner::Memory;
use crate::engine::sequence::Sequence;
use crate::engine::verify::Compiled;
use crate::engine::work::Row;
use crate::model::Model;

/// From a token of each row and the head's last state, to its next state and the logits `[rows, vocabulary]`.
pub(in crate::engine) type HeadPass = Compiled<(Segment, Option<Array>), (Array, Array)>;

pub(in crate::engine) fn compiled(model: &Model) -> HeadPass {
    let model = model.clone();
    compile_stateful(Box::new(move |memory: &mut Memory, (segment, before): &(Segment, Option<Array>)| {
        let (state, logits) =
            model.decoder().draft(&segment.tokens, before.as_ref(), &segment.batch, &mut memory.cache);
        (state, logits.squeeze(1))
    }))
}

impl Engine {
    /// If the head is what drafts, replaces all tokens of each row but its first.
    pub(in crate::engine) fn draft_with_head(&mut self, rows: &mut [Row]) -> Result<()> {
        let uses_head = self.drafter.as_ref().is_some_and(|drafter| matches!(drafter.source, super::Source::Head));
        let (longest, mut before) = (rows.iter().map(|row| row.tokens.len()).max().filter(|_| uses_head), None);
        for next in 1..longest.unwrap_or(0) {
            // A shorter row stays at its last token. The pass that verifies it writes that entry again.
            let step = |row: &Row| {
                let count = next.min(row.tokens.len());
                let length = row.length - row.tokens.len() + count;
                Row { tokens: vec![row.tokens[count - 1]], length, ..row.clone() }
            };
            let steps: Vec<Row> = rows.iter().map(step).collect();
            let sequences: Vec<&Sequence> = rows.iter().filter_map(|row| self.scheduler.get(row.id)).collect();
            let mut choice = Choice::new(&sequences, rows.len(), self.model.vocabulary())?;
            // A grammar has yet to take the tokens of the draft.
            choice.masks.take_if(|_| next > 1);

            let segment = self.runner.pack_drafts(&steps);
            let (verifier, memory) = self.runner.verifier();
            let (state, logits) = verifier.head.call(memory, &(segment, before.take()));
            let chosen = self.draft_chooser.choose(&mut memory.latest, logits, &steps, choice)?;
            for (row, (token, _)) in rows.iter_mut().zip(chosen.read()?) {
                // A head that overflows is merely wrong.
                let token = token.min(self.model.vocabulary() as u32 - 1);
                row.tokens.get_mut(next).into_iter().for_each(|guess| *guess = token);
            }
            before = Some(state);
        }
        Ok(())
    }
}
