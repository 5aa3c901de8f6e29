//! Lays the rows of a step out as ragged passes of a few rounded shapes.
//!
//! A pass has two rectangles, which the model sees as one flat run: the replies, `[rows, 1]`, and the prompts,
//! `[rows, length]`. Prompts of different lengths are cut into tiles, a row each. All keys are written before any are
//! read, so a tile sees the ones before it as if they had come in an earlier pass. Recurrent state cannot be split like
//! that, nor can an encoder's text, so there only prompts of one rounded length share a pass.

use std::collections::BTreeMap;
use std::iter::{repeat, repeat_n};
use std::ops::Range;

use ferrofuse::{Array, Tree, r#where};
use serde::{Deserialize, Serialize};

use super::budget::Budget;
use super::images;
use super::policy::{Policy, four_an_octave};
use super::work::Row;
use crate::cache::Batch;
use crate::model::Model;

/// The lane of a row that only pads a batch. Whatever is written there is dropped.
pub(super) const NO_LANE: i32 = i32::MAX;
/// Stands for the token that the device chose last in the row's lane.
const LATEST: i32 = -1;

/// A rectangle of tokens, and where its rows lie in the cache.
#[derive(Clone, Tree)]
pub(super) struct Segment {
    pub tokens: Array,
    pub batch: Batch,
}

/// What the device gets for one pass.
#[derive(Clone, Tree)]
pub(super) struct PassInput {
    pub replies: Option<Segment>,
    pub prompts: Option<Segment>,
    /// Whether the hidden states of all tokens of the prompts are wanted, besides that of each row's last.
    #[tree(setting)]
    pub keeps_all: bool,
}

/// A row, and where its results lie among those of its pass.
pub(super) struct Placed {
    pub row: Row,
    /// Its last token, among the last tokens of both rectangles.
    pub last: usize,
    /// Its readout, among all tokens of the prompts' rectangle.
    pub readout: Range<usize>,
}

/// Some of a row's tokens.
#[derive(Clone, Copy)]
struct Tile<'a> {
    row: &'a Row,
    tokens: &'a [u32],
    /// The sequence's length with them.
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

    /// How many of a prompt's `backlog` go into a step that has `room` left of `whole`, and the room that they take.
    pub fn share(&self, backlog: usize, room: usize, whole: usize) -> (usize, usize) {
        let count = match self.is_encoder {
            true if backlog > room && room < whole => return (0, 0),
            true => backlog,
            false => backlog.min(room),
        };
        let unit = if self.is_encoder { 1 } else { self.policy.tile };
        (count, self.policy.row_length(count).next_multiple_of(unit).min(room))
    }

    /// The passes of a step, with page tables of `width` entries. The replies join the first.
    pub fn pack(&self, mut replies: Vec<Row>, prompts: Vec<Row>, width: usize) -> Vec<(PassInput, Vec<Placed>)> {
        let mut by_length: BTreeMap<usize, Vec<Row>> = BTreeMap::new();
        for row in prompts {
            let least = if replies.is_empty() { 1 } else { self.policy.tile };
            let length = self.policy.row_length(row.tokens.len().next_multiple_of(least));
            // An encoder's padding has positions too, which must exist.
            let length = if self.is_encoder { length.min(self.budget.context) } else { length };
            by_length.entry(length).or_default().push(row);
        }
        if by_length.is_empty() || (self.can_tile() && (by_length.len() > 1 || !replies.is_empty())) {
            by_length = [(self.policy.tile, by_length.into_values().flatten().collect())].into();
        }
        let pass = |(length, prompts)| self.pass(std::mem::take(&mut replies), prompts, length, width);
        by_length.into_iter().map(pass).collect()
    }

    /// The rectangle of some replies, with no padding.
    pub fn replies_alone(&self, replies: &[Row], width: usize) -> Segment {
        self.segment(&replies.iter().map(|row| Some(Tile::whole(row))).collect::<Vec<_>>(), 1, width, false)
    }

    /// The rectangle of some replies with their drafts.
    pub fn drafts(&self, rows: &[Row], width: usize) -> Segment {
        let length = self.policy.verified_length(rows.iter().map(|row| row.tokens.len()).max().unwrap_or(1));
        let mut tiles: Vec<_> = rows.iter().map(|row| Some(Tile::whole(row))).collect();
        tiles.resize(self.policy.decode_rows(rows.len()).min(self.budget.lanes), None);
        self.segment(&tiles, length, width, true)
    }

    fn can_tile(&self) -> bool {
        !self.budget.is_hybrid && !self.is_encoder
    }

    fn pass(&self, replies: Vec<Row>, prompts: Vec<Row>, length: usize, width: usize) -> (PassInput, Vec<Placed>) {
        let mut places = Vec::new();
        let mut reply_tiles = vec![None; self.reply_rows(replies.len(), !prompts.is_empty())];
        for (index, row) in replies.iter().enumerate() {
            let last = if reply_tiles.len() == self.budget.lanes { row.lane } else { index };
            reply_tiles[last] = Some(Tile::whole(row));
            places.push((last, 0..0));
        }
        let mut prompt_tiles = Vec::new();
        for row in &prompts {
            prompt_tiles.extend(Tile::cut(row, length).map(Some));
            let padding_after = if self.is_encoder { length - row.tokens.len() } else { 0 };
            let place = |position: usize| prompt_tiles.len() * length - padding_after - (row.length - position);
            let readout = if row.readout.is_empty() { 0..0 } else { place(row.readout.start)..place(row.readout.end) };
            places.push((reply_tiles.len() + prompt_tiles.len() - 1, readout));
        }
        let rounded = four_an_octave(prompt_tiles.len()).min(self.policy.chunk / length);
        prompt_tiles.resize(prompt_tiles.len().max(rounded), None);

        let segment = |tiles: &[Option<Tile>], length: usize| {
            // A shape that may hold padding is always treated so, or it would be compiled twice.
            let is_padded = length > 1 || tiles.len() > self.policy.exact_rows || tiles.iter().any(Option::is_none);
            (!tiles.is_empty()).then(|| self.segment(tiles, length, width, is_padded))
        };
        let keeps_all = prompts.iter().any(|row| !row.readout.is_empty());
        let input = PassInput { replies: segment(&reply_tiles, 1), prompts: segment(&prompt_tiles, length), keeps_all };
        let rows = replies.into_iter().chain(prompts).zip(places);
        (input, rows.map(|(row, (last, readout))| Placed { row, last, readout }).collect())
    }

    /// With a row for every lane, recurrent state is updated where it lies. Otherwise it is copied out and back.
    fn reply_rows(&self, replies: usize, is_beside_prompts: bool) -> usize {
        let spares_copies = self.budget.is_hybrid && self.policy.is_accelerator && 3 * replies >= self.budget.lanes;
        match replies {
            0 => 0,
            _ if spares_copies => self.budget.lanes,
            _ if is_beside_prompts => self.policy.decode_rows_beside_prompts(replies).min(self.budget.lanes),
            _ => self.policy.decode_rows(replies).min(self.budget.lanes),
        }
    }

    /// The arrays for rows of `length` tokens. An absent tile is a row of padding, which sees no key.
    fn segment(&self, tiles: &[Option<Tile>], length: usize, width: usize, is_padded: bool) -> Segment {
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
        let in_own_lane = |(index, tile): (usize, &Option<Tile>)| tile.is_none_or(|tile| tile.row.lane == index);
        let is_by_lane = (length == 1 || self.budget.lanes == 1)
            && tiles.len() == self.budget.lanes
            && tiles.iter().enumerate().all(in_own_lane);
        let mut batch = Batch {
            lengths: column(0, |tile| tile.length),
            page_table: table(|row| &row.pages),
            window_page_table: self.budget.window.map(|_| table(|row| &row.window_pages)),
            counts: is_padded.then(|| column(0, |tile| tile.count())),
            slots: (!is_by_lane).then(|| column(NO_LANE, |tile| tile.row.lane)),
            prompt_lengths: self.rotates_by_length.then(|| column(1, |tile| tile.row.prompt_length)),
            rotary_shifts: None,
            embeddings: None,
        };
        let reads =
            tiles.iter().map(|tile| tile.map(|tile| (&tile.row.images, tile.length - tile.count()..tile.length)));
        images::add_to_batch(&mut batch, &reads.collect::<Vec<_>>(), length);
        Segment { tokens: Array::from_slice(&tokens, &[tiles.len(), length]), batch }
    }
}

impl<'a> Tile<'a> {
    fn whole(row: &'a Row) -> Tile<'a> {
        Tile { row, tokens: &row.tokens, length: row.length }
    }

    /// Only the first tile may be short, so with its padding before it the tokens stay one run.
    fn cut(row: &'a Row, length: usize) -> impl Iterator<Item = Tile<'a>> {
        let tile = move |(later, tokens)| Tile { row, tokens, length: row.length - later * length };
        row.tokens.rchunks(length).enumerate().rev().map(tile)
    }

    fn count(&self) -> usize {
        self.tokens.len().max(1)
    }

    fn ids(&self) -> impl Iterator<Item = i32> {
        self.tokens.iter().map(|&token| token as i32).chain(self.tokens.is_empty().then_some(LATEST))
    }
}

impl Segment {
    /// The tokens of replies, with those filled in that only the device knows.
    pub fn tokens_with(&self, latest: &Array) -> Array {
        r#where(&self.tokens.equal(LATEST), self.batch.per_row(latest).expand_dims(1), &self.tokens)
    }
}
