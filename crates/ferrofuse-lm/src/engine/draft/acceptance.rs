//! Adapts the depth of a sequence's drafts to its recent acceptance rate.

/// The prior: a sequence starts as if this many tokens had been accepted for one rejected.
const PRIOR: f32 = 2.0;
/// The decay of the counts with each draft.
const DECAY_PER_DRAFT: f32 = 0.85;
/// Their decay with each token, so that a sequence which has stopped drafting tries again.
const DECAY_PER_TOKEN: f32 = 0.99;

/// Exponential moving counts of accepted and rejected tokens.
#[derive(Default)]
pub(in crate::engine) struct AcceptanceRate {
    accepted: f32,
    rejected: f32,
    is_disabled: bool,
}

impl AcceptanceRate {
    /// The longest draft, up to `max_depth`, that is accepted whole with a chance of at least `min_acceptance`.
    pub fn depth(&self, max_depth: usize, min_acceptance: f32) -> usize {
        let chance = (self.accepted + PRIOR) / (self.accepted + self.rejected + PRIOR + 1.0);
        (1..=max_depth).take_while(|&depth| !self.is_disabled && chance.powi(depth as i32) >= min_acceptance).count()
    }

    /// Only the first wrong token counts as rejected, since the later ones were never tested.
    pub fn note_draft(&mut self, drafted: usize, accepted: usize) {
        self.accepted = self.accepted * DECAY_PER_DRAFT + accepted as f32;
        self.rejected = self.rejected * DECAY_PER_DRAFT + f32::from(accepted < drafted);
    }

    pub fn note_token(&mut self) {
        self.accepted *= DECAY_PER_TOKEN;
        self.rejected *= DECAY_PER_TOKEN;
    }

    pub fn disable(&mut self) {
        self.is_disabled = true;
    }
}
