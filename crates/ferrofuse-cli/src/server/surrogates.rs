//! Repairs the lone surrogates that JavaScript leaves in JSON when it cuts a string inside a character.

const ESCAPE_BYTES: usize = 6;

/// Replaces each `\uXXXX` that is half of a surrogate pair, without the other half, by U+FFFD.
pub fn replace_lone(json: &mut [u8]) {
    let mut at = 0;
    while let Some(skipped) = json.get(at..).and_then(|rest| rest.iter().position(|&byte| byte == b'\\')) {
        at += skipped;
        at += match (code_unit(json, at), code_unit(json, at + ESCAPE_BYTES)) {
            (Some(0xD800..0xDC00), Some(0xDC00..0xE000)) => 2 * ESCAPE_BYTES,
            (Some(0xD800..0xE000), _) => {
                json[at..][..ESCAPE_BYTES].copy_from_slice(br"\ufffd");
                ESCAPE_BYTES
            }
            // What follows the backslash may be another one.
            _ => 2,
        };
    }
}

fn code_unit(json: &[u8], at: usize) -> Option<u16> {
    let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(br"\u")?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}
