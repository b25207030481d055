//! Any path as a `String`, and back without loss, for flags that join a path to other text and for
//! names in an initramfs. A byte that is not UTF-8 becomes one of the last private-use characters.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

/// Byte N is this character plus N.
const FIRST: u32 = 0x10_ff00;

fn byte_of(c: char) -> Option<u8> {
    u8::try_from(u32::from(c).checked_sub(FIRST)?).ok().filter(|byte| !byte.is_ascii())
}

pub fn encode(path: impl AsRef<OsStr>) -> String {
    let escape = |byte: &u8| char::from_u32(FIRST + u32::from(*byte));
    let mut text = String::new();
    for chunk in path.as_ref().as_bytes().utf8_chunks() {
        for c in chunk.valid().chars() {
            match byte_of(c) {
                Some(_) => text.extend(c.to_string().as_bytes().iter().filter_map(escape)),
                None => text.push(c),
            }
        }
        text.extend(chunk.invalid().iter().filter_map(escape));
    }
    text
}

pub fn bytes(text: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    for c in text.chars() {
        match byte_of(c) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    bytes
}

pub fn decode(text: &str) -> PathBuf {
    OsString::from_vec(bytes(text)).into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::testing::Random;

    #[test]
    fn any_bytes_come_back_and_plain_text_is_not_changed() {
        assert_eq!(encode("café/a:b"), "café/a:b");
        let pieces: [&[u8]; 7] =
            [b"a", b"/", b"\xe9", b"\xc3", b"\xa9", "\u{10ffe9}".as_bytes(), b"\xf4\x8f"];
        let mut random = Random(3);
        for _ in 0..2000 {
            let path = [0; 5].map(|_| pieces[random.below(pieces.len())]).concat();
            assert_eq!(bytes(&encode(OsStr::from_bytes(&path))), path);
        }
    }
}
