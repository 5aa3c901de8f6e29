//! Encodes a long text piece by piece. Encoding it at once takes 200 bytes of memory for each byte of text.
//!
//! Pieces overlap, and are spliced in the middle of the overlap, where neither is disturbed by having been cut:
//!
//! ```text
//! piece      ───────────────┬──────┤
//! overlap            ├──────┼──────┤
//! next piece         ├──────┴───────────────
//! ```

use super::Tokenizer;
use crate::Result;

const PIECE_BYTES: usize = 64 << 10;
const OVERLAP_BYTES: usize = 2 << 10;
/// In a run such as a long number, tokens depend on where the run starts. This many starts are tried for an overlap.
const STARTS: usize = 256;

impl Tokenizer {
    /// The tokens of [`Tokenizer::encode`], with little more memory than they take themselves.
    pub fn encode_in_pieces(&self, text: &str) -> Result<Vec<u32>> {
        let (mut tokens, after) = self.special_affixes()?;
        self.append_pieces(text, &mut tokens)?;
        tokens.extend(after);
        Ok(tokens)
    }

    /// The same for [`Tokenizer::encode_verbatim`].
    pub fn encode_verbatim_in_pieces(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        self.append_pieces(text, &mut tokens).map(|()| tokens)
    }

    /// The tokens that [`Tokenizer::encode`] puts before and after a text's own.
    pub(crate) fn special_affixes(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        let (with_affixes, own) = (self.encode("a")?, self.encode_verbatim("a")?);
        let start = (0..with_affixes.len()).find(|&at| with_affixes[at..].starts_with(&own)).unwrap_or(0);
        Ok((with_affixes[..start].to_vec(), with_affixes[with_affixes.len().min(start + own.len())..].to_vec()))
    }

    fn append_pieces(&self, text: &str, tokens: &mut Vec<u32>) -> Result<()> {
        let mut end = text.floor_char_boundary(PIECE_BYTES);
        let mut piece = Piece { start: 0, tokens: self.encode_verbatim(&text[..end])?, appended: 0 };
        while end < text.len() {
            let next_end = text.floor_char_boundary(end + (end - piece.start).max(PIECE_BYTES) - OVERLAP_BYTES);
            piece = match self.splice(text, &piece, end, next_end)? {
                Some((kept, next)) => {
                    tokens.extend(&piece.tokens[piece.appended..kept]);
                    next
                }
                None => Piece { tokens: self.encode_verbatim(&text[piece.start..next_end])?, ..piece },
            };
            end = next_end;
        }
        tokens.extend(&piece.tokens[piece.appended..]);
        Ok(())
    }

    /// The piece that takes over from one that ends at `end`, and the index in the earlier one at which it does.
    fn splice(&self, text: &str, piece: &Piece, end: usize, next_end: usize) -> Result<Option<(usize, Piece)>> {
        for start in (end - OVERLAP_BYTES..end).filter(|&at| text.is_char_boundary(at)).take(STARTS) {
            let overlap = self.encode_verbatim(&text[start..end])?;
            let (first_half, second_half) = overlap.split_at(overlap.len() / 2);
            if !first_half.is_empty() && piece.tokens[piece.appended..].ends_with(second_half) {
                let next =
                    Piece { start, tokens: self.encode_verbatim(&text[start..next_end])?, appended: first_half.len() };
                let kept = piece.tokens.len() - second_half.len();
                return Ok(next.tokens.starts_with(first_half).then_some((kept, next)));
            }
        }
        Ok(None)
    }
}

struct Piece {
    /// Where it starts in the text.
    start: usize,
    tokens: Vec<u32>,
    /// How many of its tokens the previous piece has already covered.
    appended: usize,
}
