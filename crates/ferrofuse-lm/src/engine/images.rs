//! The images of a sequence: their embeddings, their M-RoPE positions, and their identity in the prefix cache.
//!
//! In a sequence's tokens, an image's placeholders are replaced by fingerprints of its pixels. Prefixes are then
//! matched as for text, and lookup never drafts them. An image is encoded only when a pass first computes one of its
//! tokens.
//!
//! An image of 2 × 3 tokens between two texts has these positions, and shifts all that follows by −3:
//!
//! ```text
//! index    0 1 │ 2 3 4 5 6 7 │ 8 9
//! time     0 1 │ 2 2 2 2 2 2 │ 5 6
//! row      0 1 │ 2 2 2 3 3 3 │ 5 6
//! column   0 1 │ 2 3 4 2 3 4 │ 5 6
//! ```

use std::ops::Range;
use std::sync::Arc;

use ferrofuse::{Array, s, shape};

use super::Engine;
use super::work::Row;
use crate::cache::Batch;
use crate::model::Model;
use crate::{Error, PlacedImage};

/// An image, and the rotary shift of the text before it.
struct Span {
    image: PlacedImage,
    /// The placeholder token that its fingerprints replaced.
    token: u32,
    shift: i32,
}

/// Empty for a sequence of text alone.
#[derive(Default)]
pub(super) struct Images {
    spans: Arc<[Span]>,
    /// The start and the embeddings of an image that chunked prefill has only partly computed.
    unfinished: Option<(usize, Array)>,
    /// Why an image could not be encoded. Its embeddings are NaN then, which ends the sequence and clears its pages.
    pub failure: Option<Error>,
}

/// What a row knows of its sequence's images.
#[derive(Clone, Default)]
pub(super) struct RowImages {
    spans: Arc<[Span]>,
    /// The positions and the embeddings of those that overlap the row.
    encoded: Vec<(Range<usize>, Array)>,
}

impl Images {
    /// Puts the fingerprints into the tokens.
    pub fn new(images: Vec<PlacedImage>, tokens: &mut [u32]) -> Images {
        let mut spans: Vec<Span> = Vec::new();
        for image in images {
            let own = &mut tokens[image.positions()];
            let token = own[0];
            own.iter_mut().zip(image.fingerprints()).for_each(|(token, fingerprint)| *token = fingerprint);
            spans.push(Span { image, token, shift: spans.last().map_or(0, Span::shift_after) });
        }
        Images { spans: spans.into(), ..Images::default() }
    }

    pub fn of_row(&self) -> RowImages {
        RowImages { spans: self.spans.clone(), encoded: Vec::new() }
    }

    /// Gives a row the embeddings that it needs, and restores its placeholder tokens.
    fn attach(&mut self, row: &mut Row, model: &Model) {
        let computed = row.length - row.tokens.len()..row.length;
        for Span { image, token, .. } in self.spans.iter() {
            let (positions, shared) = (image.positions(), overlap(&image.positions(), &computed));
            if shared.is_empty() {
                continue;
            }
            let known = self.unfinished.take().filter(|(start, _)| *start == positions.start);
            let encoded = known.map_or_else(|| model.vision.encode(image), |(_, embeddings)| Ok(embeddings));
            let embeddings = encoded.unwrap_or_else(|error| {
                self.failure = Some(error);
                Array::full(&[positions.len(), model.decoder().hidden_size()], f32::NAN).astype(model.dtype())
            });
            self.unfinished = (computed.end < positions.end).then(|| (positions.start, embeddings.clone()));
            row.tokens[shared.start - computed.start..shared.end - computed.start].fill(*token);
            row.images.encoded.push((positions, embeddings));
        }
    }
}

impl Engine {
    /// Queues the encoding of the images in some prefill rows.
    pub(super) fn attach_images(&mut self, rows: &mut [Row]) {
        for row in rows {
            if let Some(sequence) = self.scheduler.get_mut(row.id) {
                sequence.images.attach(row, &self.model);
            }
        }
    }
}

impl Span {
    fn shift_after(&self) -> i32 {
        let [rows, columns] = self.image.grid();
        self.shift + rows.max(columns) as i32 - (rows * columns) as i32
    }
}

impl RowImages {
    /// What is added to a token's index for its time, its row and its column.
    fn shifts(&self, position: usize) -> [i32; 3] {
        let begun = self.spans.partition_point(|span| span.image.positions().start <= position);
        let Some(span) = self.spans[..begun].last() else { return [0; 3] };
        if position >= span.image.positions().end {
            return [span.shift_after(); 3];
        }
        let (index, [_, columns]) = (position - span.image.positions().start, span.image.grid());
        [0, index / columns, index % columns].map(|offset| span.shift + offset as i32 - index as i32)
    }
}

/// Adds rotary shifts and image embeddings to a batch whose rows are left-padded to `length` tokens. Each row that is
/// not padding comes with the positions that it computes. A batch of text alone is unchanged.
pub(super) fn add_to_batch(batch: &mut Batch, rows: &[Option<(&RowImages, Range<usize>)>], length: usize) {
    if rows.iter().flatten().all(|(images, _)| images.spans.is_empty()) {
        return;
    }
    let Some((_, any)) = rows.iter().flatten().flat_map(|(images, _)| &images.encoded).next() else {
        let shift = |row: &Option<(&RowImages, Range<usize>)>| {
            row.as_ref().map_or(0, |(images, computed)| images.shifts(computed.start)[0])
        };
        batch.rotary_shifts = Some(Array::from_slice(&rows.iter().map(shift).collect::<Vec<_>>(), &[rows.len(), 1, 1]));
        return;
    };
    let count = rows.len() * length;
    let (mut shifts, mut is_image) = (vec![[0; 3]; count], vec![false; count]);
    let mut embeddings = Array::zeros(&[count, any.dim(1)], any.dtype());
    for (index, row) in rows.iter().enumerate() {
        let Some((images, computed)) = row else { continue };
        let flat_index = |position: usize| (index + 1) * length - (computed.end - position);
        computed.clone().for_each(|position| shifts[flat_index(position)] = images.shifts(position));
        for (positions, encoded) in &images.encoded {
            let shared = overlap(positions, computed);
            if !shared.is_empty() {
                let part = encoded.slice(s![shared.start - positions.start..shared.end - positions.start]);
                embeddings = embeddings.slice_update(s![flat_index(shared.start)..flat_index(shared.end)], part);
                is_image[flat_index(shared.start)..flat_index(shared.end)].fill(true);
            }
        }
    }
    batch.rotary_shifts = Some(Array::from_slice(shifts.as_flattened(), &[rows.len(), length, 3]));
    let embeddings = embeddings.reshape(shape![rows.len(), length, -1]);
    batch.embeddings = Some((Array::from_slice(&is_image, &[rows.len(), length, 1]), embeddings));
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}
