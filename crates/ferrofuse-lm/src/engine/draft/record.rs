//! How deep a request's next draft goes, from what became of its earlier ones.

/// A request starts as if so many tokens had been accepted for one that was rejected.
const PRIOR: f32 = 2.0;
/// What is left of the record after a draft.
const KEPT_PER_DRAFT: f32 = 0.85;
/// The same after any token, so that a request which has stopped drafting tries again.
const KEPT_PER_TOKEN: f32 = 0.99;

/// Counts in which the latest drafts weigh most.
#[derive(Default)]
pub(in crate::engine) struct Record {
    accepted: f32,
    rejected: f32,
    has_given_up: bool,
}

impl Record {
    /// Up to `most`, how many tokens have the `worthwhile` chance to be accepted, each with all before it.
    pub fn depth(&self, most: usize, worthwhile: f32) -> usize {
        let chance = (self.accepted + PRIOR) / (self.accepted + self.rejected + PRIOR + 1.0);
        (1..=most).take_while(|&depth| !self.has_given_up && chance.powi(depth as i32) >= worthwhile).count()
    }

    /// Only the first wrong token counts as rejected, since those after it had no chance.
    pub fn note_draft(&mut self, drafted: usize, accepted: usize) {
        self.accepted = self.accepted * KEPT_PER_DRAFT + accepted as f32;
        self.rejected = self.rejected * KEPT_PER_DRAFT + f32::from(accepted < drafted);
    }

    pub fn note_token(&mut self) {
        self.accepted *= KEPT_PER_TOKEN;
        self.rejected *= KEPT_PER_TOKEN;
    }

    pub fn give_up(&mut self) {
        self.has_given_up = true;
    }
}
