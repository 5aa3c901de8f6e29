//! Decodes a token's entry in the vocabulary to the bytes that it stands for.

use tokenizers::DecoderWrapper;

pub(super) fn decode(entry: &str, decoder: Option<&DecoderWrapper>) -> Vec<u8> {
    if decoder.is_some_and(is_byte_level) {
        return entry.chars().filter_map(byte_of).collect();
    }
    // SentencePiece writes a space as a low bar, and a lone byte in hexadecimal.
    let hex = entry.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
        Some(byte) => vec![byte],
        None => entry.replace('▁', " ").into_bytes(),
    }
}

pub(super) fn is_byte_level(decoder: &DecoderWrapper) -> bool {
    match decoder {
        DecoderWrapper::Sequence(sequence) => sequence.get_decoders().iter().any(is_byte_level),
        decoder => matches!(decoder, DecoderWrapper::ByteLevel(_)),
    }
}

/// A visible Latin-1 character stands for its own byte. The other bytes have the characters from U+0100 on, in order.
fn byte_of(character: char) -> Option<u8> {
    let mut invisible = (0..=b' ').chain(0x7f..=0xa0).chain([0xad]);
    u8::try_from(character).ok().or_else(|| invisible.nth(character as usize - 0x100))
}
