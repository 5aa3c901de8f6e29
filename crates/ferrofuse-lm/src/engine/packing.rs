//! Packs the rows of a step into ragged forward passes, whose shapes are rounded to a few buckets.
//!
//! A pass has two rectangular segments, which the model sees as one flat run of tokens: the decodes, `[rows, 1]`, and
//! the prefills, `[rows, length]`. Prompts of different lengths are cut into tiles, one row each. All keys are written
//! before attention reads any, so a tile sees the tiles before it as if they had come in an earlier pass. That does not
//! work for recurrent state or for an encoder, so there only prompts of the same rounded length share a pass.

use std::iter::{repeat, repeat_n};
use std::ops::Range;

use ferrofuse::{Array, Tree, r#where};
use serde::{Deserialize, Serialize};

use super::budget::Budget;
use super::images;
use super::policy::{Policy, round_to_bucket};
use super::work::Row;
use crate::cache::Batch;
use crate::model::Model;

/// The slot of a padding row. Writes to it are out of bounds, and so are dropped.
pub(super) const NO_SLOT: i32 = i32::MAX;
/// Stands for the token that was last sampled in the row's slot, which the host may not know yet.
const LAST_TOKEN: i32 = -1;

/// One segment of a pass: `[rows, length]` tokens, and where each row's sequence is in the cache.
#[derive(Clone, Tree)]
pub(super) struct SegmentInput {
    pub tokens: Array,
    pub batch: Batch,
}

/// The inputs of one forward pass.
#[derive(Clone, Tree)]
pub(super) struct PassInput {
    pub decodes: Option<SegmentInput>,
    pub prefills: Option<SegmentInput>,
    /// Whether the hidden states of all prefill tokens are returned, and not only that of each row's last.
    #[tree(setting)]
    pub keeps_all: bool,
}

/// A row, and where its results are in those of its pass.
pub(super) struct PackedRow {
    pub row: Row,
    /// The index of its last token's hidden state, counting the decode rows and then the prefill rows.
    pub last: usize,
    /// The indices of its readout among all tokens of the prefill segment.
    pub readout: Range<usize>,
}

/// A run of a row's tokens that fills one row of a segment.
#[derive(Clone, Copy)]
struct Tile<'a> {
    row: &'a Row,
    tokens: &'a [u32],
    /// The sequence's length up to and including them.
    length: usize,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Packer {
    policy: Policy,
    budget: Budget,
    is_encoder: bool,
    rotates_by_length: bool,
}

impl Packer {
    pub fn new(model: &Model, budget: Budget) -> Packer {
        let (policy, is_encoder) = (Policy::of(model.device()), model.is_encoder());
        Packer { policy, budget, is_encoder, rotates_by_length: model.rotates_by_length() }
    }

    /// Chunked prefill: how many of a prompt's `backlog` go into a step with `room` left of a token budget of `whole`,
    /// and how much of the budget they use after padding.
    pub fn share(&self, backlog: usize, room: usize, whole: usize) -> (usize, usize) {
        let count = match self.is_encoder {
            true if backlog > room && room < whole => return (0, 0),
            true => backlog,
            false => backlog.min(room),
        };
        let unit = if self.is_encoder { 1 } else { self.policy.tile };
        (count, self.policy.row_length(count).next_multiple_of(unit).min(room))
    }

    /// The passes of a step, with page tables of `width` entries. The decodes join the first pass.
    pub fn pack(&self, mut decodes: Vec<Row>, prefills: Vec<Row>, width: usize) -> Vec<(PassInput, Vec<PackedRow>)> {
        // The rows of each padded length, from the shortest to the longest.
        let mut by_length: Vec<(usize, Vec<Row>)> = Vec::new();
        for row in prefills {
            let granule = if decodes.is_empty() { 1 } else { self.policy.tile };
            let length = self.policy.row_length(row.tokens.len().next_multiple_of(granule));
            // An encoder's padding has positions too, which must exist.
            let length = if self.is_encoder { length.min(self.budget.context) } else { length };
            match by_length.binary_search_by_key(&length, |&(length, _)| length) {
                Ok(at) => by_length[at].1.push(row),
                Err(at) => by_length.insert(at, (length, vec![row])),
            }
        }
        if by_length.is_empty() || (self.can_tile() && (by_length.len() > 1 || !decodes.is_empty())) {
            by_length = vec![(self.policy.tile, by_length.into_iter().flat_map(|(_, rows)| rows).collect())];
        }
        let pass = |(length, prefills)| self.pass(std::mem::take(&mut decodes), prefills, length, width);
        by_length.into_iter().map(pass).collect()
    }

    /// A decode segment without padding.
    pub fn unpadded_decodes(&self, decodes: &[Row], width: usize) -> SegmentInput {
        self.segment(&decodes.iter().map(|row| Some(Tile::whole(row))).collect::<Vec<_>>(), 1, width, false)
    }

    /// A segment in which each row is a sequence's last token and its draft.
    pub fn drafts(&self, rows: &[Row], width: usize) -> SegmentInput {
        let length = self.policy.verified_length(rows.iter().map(|row| row.tokens.len()).max().unwrap_or(1));
        let mut tiles: Vec<_> = rows.iter().map(|row| Some(Tile::whole(row))).collect();
        tiles.resize(self.policy.decode_rows(rows.len()).min(self.budget.max_sequences), None);
        self.segment(&tiles, length, width, true)
    }

    fn can_tile(&self) -> bool {
        !self.budget.is_hybrid && !self.is_encoder
    }

    fn pass(&self, decodes: Vec<Row>, prefills: Vec<Row>, length: usize, width: usize) -> (PassInput, Vec<PackedRow>) {
        let mut outputs = Vec::new();
        let mut decode_tiles = vec![None; self.padded_decode_rows(decodes.len(), !prefills.is_empty())];
        for (index, row) in decodes.iter().enumerate() {
            let last = if decode_tiles.len() == self.budget.max_sequences { row.slot } else { index };
            decode_tiles[last] = Some(Tile::whole(row));
            outputs.push((last, 0..0));
        }
        let mut prefill_tiles = Vec::new();
        for row in &prefills {
            prefill_tiles.extend(Tile::cut(row, length).map(Some));
            let padding_after = if self.is_encoder { length - row.tokens.len() } else { 0 };
            let flat_index = |position: usize| prefill_tiles.len() * length - padding_after - (row.length - position);
            let readout =
                if row.readout.is_empty() { 0..0 } else { flat_index(row.readout.start)..flat_index(row.readout.end) };
            outputs.push((decode_tiles.len() + prefill_tiles.len() - 1, readout));
        }
        let rounded = round_to_bucket(prefill_tiles.len()).min(self.policy.prefill_chunk / length);
        prefill_tiles.resize(prefill_tiles.len().max(rounded), None);

        let segment = |tiles: &[Option<Tile>], length: usize| {
            // A shape that may hold padding is always treated so, or it would be compiled twice.
            let is_padded =
                length > 1 || tiles.len() > self.policy.max_unpadded_rows || tiles.iter().any(Option::is_none);
            (!tiles.is_empty()).then(|| self.segment(tiles, length, width, is_padded))
        };
        let keeps_all = prefills.iter().any(|row| !row.readout.is_empty());
        let input =
            PassInput { decodes: segment(&decode_tiles, 1), prefills: segment(&prefill_tiles, length), keeps_all };
        let rows = decodes.into_iter().chain(prefills).zip(outputs);
        (input, rows.map(|(row, (last, readout))| PackedRow { row, last, readout }).collect())
    }

    /// The padded row count of a decode segment.
    fn padded_decode_rows(&self, decodes: usize, is_mixed: bool) -> usize {
        match decodes {
            0 => 0,
            _ if is_mixed => self.policy.mixed_decode_rows(decodes).min(self.budget.max_sequences),
            _ => self.policy.decode_rows(decodes).min(self.budget.max_sequences),
        }
    }

    /// The arrays for rows of `length` tokens. An absent tile is a padding row, which attends to nothing.
    fn segment(&self, tiles: &[Option<Tile>], length: usize, width: usize, is_padded: bool) -> SegmentInput {
        let column = |padding: i32, value: fn(&Tile) -> usize| {
            let values = tiles.iter().map(|tile| tile.as_ref().map_or(padding, |tile| value(tile) as i32));
            Array::from_slice(&values.collect::<Vec<_>>(), &[tiles.len()])
        };
        let table = |pages: fn(&Row) -> &[usize]| {
            let mut entries = Vec::with_capacity(tiles.len() * width);
            for pages in tiles.iter().map(|tile| tile.map_or(&[][..], |tile| pages(tile.row))) {
                entries.extend(pages.iter().map(|&page| page as i32).chain(repeat(0)).take(width));
            }
            Array::from_slice(&entries, &[tiles.len(), width])
        };
        let mut tokens = Vec::with_capacity(tiles.len() * length);
        for tile in tiles {
            let real = tile.iter().flat_map(Tile::ids);
            let padding_before = if self.is_encoder { 0 } else { length - tile.as_ref().map_or(0, Tile::count) };
            tokens.extend(repeat_n(0, padding_before).chain(real).chain(repeat(0)).take(length));
        }
        let in_own_slot = |(index, tile): (usize, &Option<Tile>)| tile.is_none_or(|tile| tile.row.slot == index);
        let is_by_slot = (length == 1 || self.budget.max_sequences == 1)
            && tiles.len() == self.budget.max_sequences
            && tiles.iter().enumerate().all(in_own_slot);
        let mut batch = Batch {
            lengths: column(0, |tile| tile.length),
            page_table: table(|row| &row.pages),
            window_page_table: self.budget.window.map(|_| table(|row| &row.window_pages)),
            counts: is_padded.then(|| column(0, |tile| tile.count())),
            slots: (!is_by_slot).then(|| column(NO_SLOT, |tile| tile.row.slot)),
            prompt_lengths: self.rotates_by_length.then(|| column(1, |tile| tile.row.prompt_length)),
            rotary_shifts: None,
            embeddings: None,
        };
        let reads =
            tiles.iter().map(|tile| tile.map(|tile| (&tile.row.images, tile.length - tile.count()..tile.length)));
        images::add_to_batch(&mut batch, &reads.collect::<Vec<_>>(), length);
        SegmentInput { tokens: Array::from_slice(&tokens, &[tiles.len(), length]), batch }
    }
}

impl<'a> Tile<'a> {
    fn whole(row: &'a Row) -> Tile<'a> {
        Tile { row, tokens: &row.tokens, length: row.length }
    }

    /// Only the first tile may be short. It is padded on the left, so the row's tokens stay contiguous.
    fn cut(row: &'a Row, length: usize) -> impl Iterator<Item = Tile<'a>> {
        let tile = move |(later, tokens)| Tile { row, tokens, length: row.length - later * length };
        row.tokens.rchunks(length).enumerate().rev().map(tile)
    }

    fn count(&self) -> usize {
        self.tokens.len().max(1)
    }

    fn ids(&self) -> impl Iterator<Item = i32> {
        self.tokens.iter().map(|&token| token as i32).chain(self.tokens.is_empty().then_some(LAST_TOKEN))
    }
}

impl SegmentInput {
    /// The tokens of a decode segment, with those filled in that only the device knows yet.
    pub fn tokens_with(&self, last_tokens: &Array) -> Array {
        r#where(&self.tokens.equal(LAST_TOKEN), self.batch.per_row(last_tokens).expand_dims(1), &self.tokens)
    }
}
