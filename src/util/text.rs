//! Text for messages: the name that a typing slip was meant to be, values, and words of a command.

use std::cmp::Reverse;
use std::path::Path;

/// The candidate that `word` is most likely a slip for. Letter case, and `_` for `-`, do not count.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let plain =
        |text: &str| String::from_iter(text.to_lowercase().replace('_', "-").chars().take(64));
    let word = plain(word);
    let score = |name: &&str| {
        let name = plain(name);
        let same_start = word.bytes().zip(name.bytes()).take_while(|(a, b)| a == b).count();
        (strsim::damerau_levenshtein(&word, &name), Reverse(same_start), name)
    };
    let best = candidates.into_iter().min_by_key(score)?;
    (score(&best).0 <= word.len().div_ceil(3)).then_some(best)
}

/// Two lower-case digits for each byte.
pub fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

/// The value, or `-` where it is unknown.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

/// The end of a message about a `word` that is not among `candidates`; empty if none is near it.
pub fn did_you_mean<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let mut letters = [0i16; 256];
    for byte in word.bytes().take(i16::MAX as usize) {
        letters[usize::from(byte.to_ascii_lowercase())] += 1;
    }
    // A kernel has 50,000 functions, and counting letters rules out nearly all of them.
    let could_be_near = |name: &&str| {
        let mut left = letters;
        let mut shared = 0;
        for byte in name.bytes() {
            let count = &mut left[usize::from(byte.to_ascii_lowercase())];
            shared += usize::from(*count > 0);
            *count -= i16::from(*count > 0);
        }
        name.len().max(word.len()) - shared <= word.len().div_ceil(3)
    };
    let meant = nearest(word, candidates.into_iter().filter(could_be_near));
    meant.map(|meant| format!("; did you mean {meant}?")).unwrap_or_default()
}

/// A time in lower case, as one or more numbers with their units: `1.5s`, `1m30s`, `1h 5m`.
pub fn time_in_ns(text: &str) -> Option<f64> {
    let mut rest = text.trim();
    let mut total = None;
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(char::is_alphabetic)?);
        rest = after.trim_start_matches(char::is_alphabetic);
        let unit_ns = match &after[..after.len() - rest.len()] {
            "ns" => 1.0,
            "us" | "µs" => 1e3,
            "ms" => 1e6,
            "s" | "sec" => 1e9,
            "m" | "min" => 60e9,
            "h" => 3600e9,
            _ => return None,
        };
        let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0)?;
        *total.get_or_insert(0.0) += number * unit_ns;
    }
    total
}

pub fn has_wildcard(pattern: &str) -> bool {
    pattern.contains(['*', '?'])
}

/// Whether `pattern` matches all of `name`. `*` stands for any text, and `?` for any one byte.
pub fn wildcard_matches(pattern: &str, name: &str) -> bool {
    let (mut pattern, mut name) = (pattern.as_bytes(), name.as_bytes());
    // What follows the last `*`, and the part of the name against which that is being tried.
    let mut retry: Option<(&[u8], &[u8])> = None;
    while let Some((byte, rest)) = name.split_first() {
        match (pattern.split_first(), retry) {
            (Some((b'*', after)), _) => {
                pattern = after;
                retry = Some((after, name));
            }
            (Some((wanted, after)), _) if wanted == byte || *wanted == b'?' => {
                pattern = after;
                name = rest;
            }
            (_, Some((after, tried))) => {
                pattern = after;
                name = &tried[1..];
                retry = Some((after, name));
            }
            (_, None) => return false,
        }
    }
    pattern.iter().all(|&byte| byte == b'*')
}

/// `path` as one word of a shell command, and never as an option.
pub fn shell_word(path: &Path) -> String {
    let path = path.to_string_lossy();
    let text = if path.starts_with('-') { format!("./{path}") } else { path.into() };
    if text.chars().all(|c| c.is_alphanumeric() || "/._-+".contains(c)) {
        return text;
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::testing::Random;

    #[test]
    fn the_parts_of_a_time_are_added() {
        for (text, seconds) in [("1m30s", 90.0), ("1h 2min 0.5s", 3720.5), ("2 s500ms", 2.5)] {
            assert_eq!(time_in_ns(text), Some(seconds * 1e9), "{text}");
        }
        for wrong in ["", "30", "1m30", "m30s", "1m-30s", "1m30x", "1ms s"] {
            assert_eq!(time_in_ns(wrong), None, "{wrong}");
        }
    }

    #[test]
    fn wildcards_match_what_the_same_regular_expression_does() {
        let mut random = Random(7);
        let mut text = |letters: &[u8]| -> String {
            let length = random.below(7);
            (0..length).map(|_| char::from(letters[random.below(letters.len())])).collect()
        };
        for _ in 0..3000 {
            let (pattern, name) = (text(b"ab*?"), text(b"ab"));
            let regex = format!("^{}$", pattern.replace('?', ".").replace('*', ".*"));
            let expected = regex_lite::Regex::new(&regex).unwrap().is_match(&name);
            assert_eq!(wildcard_matches(&pattern, &name), expected, "{pattern} {name}");
        }
    }
}
