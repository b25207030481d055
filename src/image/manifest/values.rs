//! The kinds of value in a manifest. Each checks itself as it is read, so its error has a line.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::time::Duration;

use serde::de::value::SeqAccessDeserializer;
use serde::de::{Error, IntoDeserializer, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::image::{blob, guest_path};
use crate::util::{nearest, time_in_ns};

/// Reads one of a few words, in any letter case.
pub(super) fn choose<T: Copy>(word: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let plain = word.trim().to_lowercase().replace(['_', ' '], "-");
    choices.iter().find(|(name, _)| *name == plain).map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        match nearest(word, names.iter().copied()) {
            Some(meant) => format!("unknown value {word:?}; did you mean \"{meant}\"?"),
            None => format!("unknown value {word:?}; use one of {}", names.join(", ")),
        }
    })
}

/// A list, whose brackets may be left out around a single string.
#[derive(Debug)]
pub enum OneOrMore<T> {
    One(T),
    List(Vec<T>),
}

impl<T> Default for OneOrMore<T> {
    fn default() -> Self {
        Self::List(Vec::new())
    }
}

impl<T> Deref for OneOrMore<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::One(item) => std::slice::from_ref(item),
            Self::List(items) => items,
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMore<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>> Visitor<'de> for Either<T> {
            type Value = OneOrMore<T>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string or a list of strings")
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
                T::deserialize(text.into_deserializer()).map(OneOrMore::One)
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list)).map(OneOrMore::List)
            }
        }
        deserializer.deserialize_any(Either(PhantomData))
    }
}

/// A program and its arguments. A single string is a script for the guest's shell.
#[derive(Debug)]
pub struct Command(pub Vec<String>);

impl<'de> Deserialize<'de> for Command {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match OneOrMore::deserialize(deserializer)? {
            OneOrMore::One(script) => Ok(Self(vec!["sh".into(), "-c".into(), script])),
            OneOrMore::List(words) if words.is_empty() => {
                Err(D::Error::custom("the command is empty"))
            }
            OneOrMore::List(words) => Ok(Self(words)),
        }
    }
}

/// A number or a string as text, so that a value in the wrong form still gets our own advice.
pub(super) struct Scalar(pub String);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => Ok(Self(text.trim().to_lowercase())),
            toml::Value::Integer(number) => Ok(Self(number.to_string())),
            other => Err(D::Error::custom(format!(
                "expected a string or a whole number, not this {}",
                other.type_str()
            ))),
        }
    }
}

/// A size on the command line, written as in a manifest.
pub fn parse_size(text: &str) -> Result<u64, String> {
    Size::try_from(Scalar(text.trim().to_lowercase())).map(|size| size.0)
}

/// A time on the command line, written as in a manifest.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    Time::try_from(Scalar(text.trim().to_lowercase())).map(|time| time.0)
}

fn with_unit(text: &str, scale_of: impl Fn(&str) -> Option<f64>) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic())?);
    let value = number.trim().parse::<f64>().ok()? * scale_of(unit)?;
    (1.0..1e18).contains(&value).then_some(value as u64)
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Scalar")]
pub struct Size(pub u64);

impl TryFrom<Scalar> for Size {
    type Error = String;

    fn try_from(Scalar(text): Scalar) -> Result<Self, String> {
        let scale_of = |unit: &str| {
            let unit = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit);
            Some(
                1024f64
                    .powi(["k", "m", "g", "t"].iter().position(|name| *name == unit)? as i32 + 1),
            )
        };
        let advice =
            || format!("{text:?} is not a size; write it with a unit, as in \"512M\" or \"2G\"");
        with_unit(&text, scale_of).map(Self).ok_or_else(advice)
    }
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Scalar")]
pub struct Time(pub Duration);

impl TryFrom<Scalar> for Time {
    type Error = String;

    fn try_from(Scalar(text): Scalar) -> Result<Self, String> {
        let advice =
            || format!("{text:?} is not a time; write it with a unit, as in \"30s\" or \"1m30s\"");
        let ns = time_in_ns(&text).filter(|ns| (1.0..1e18).contains(ns)).ok_or_else(advice)?;
        Ok(Self(Duration::from_nanos(ns as u64)))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Scalar")]
pub struct Bits(pub u8);

impl TryFrom<Scalar> for Bits {
    type Error = String;

    fn try_from(Scalar(text): Scalar) -> Result<Self, String> {
        choose(&text, &[("32", Self(32)), ("64", Self(64))])
    }
}

/// Permission bits. Only a string is taken, since `755` as a number would be decimal.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Mode(pub u32);

impl TryFrom<toml::Value> for Mode {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let mode = value.as_str().and_then(|text| u32::from_str_radix(text.trim(), 8).ok());
        mode.filter(|mode| *mode <= 0o7777)
            .map(Self)
            .ok_or("write a mode in octal and in quotes, as in \"755\"")
    }
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "Scalar")]
pub struct Sha256(pub String);

impl TryFrom<Scalar> for Sha256 {
    type Error = &'static str;

    fn try_from(Scalar(text): Scalar) -> Result<Self, Self::Error> {
        blob::is_sha256(&text).then_some(Self(text)).ok_or("a SHA-256 has 64 hexadecimal digits")
    }
}

/// An absolute path inside the image.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct GuestPath(pub String);

impl TryFrom<String> for GuestPath {
    type Error = crate::image::ImageError;

    fn try_from(path: String) -> Result<Self, Self::Error> {
        guest_path::checked_path(&path).map(Self)
    }
}

/// A regular expression, in which `^` and `$` match at each line.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(pub regex_lite::Regex);

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let regex = regex_lite::RegexBuilder::new(&text).multi_line(true).crlf(true).build();
        regex.map(Self).map_err(|error| format!("{text:?} is not a regular expression: {error}"))
    }
}

/// An exact number or a range of them, both ends included.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Scalar")]
pub struct Count {
    pub least: u64,
    pub most: u64,
}

impl Count {
    pub fn allows(self, count: u64) -> bool {
        (self.least..=self.most).contains(&count)
    }

    fn parse(text: &str) -> Option<Self> {
        let number = |text: &str| text.trim().parse::<u64>().ok();
        let digits = text.trim_start_matches(['<', '>', '=']);
        let (least, most) = match (&text[..text.len() - digits.len()], digits.split_once("..")) {
            ("", Some((least, most))) => (number(least)?, number(most.trim_start_matches('='))?),
            ("" | "=" | "==", _) => (number(digits)?, number(digits)?),
            (">=", _) => (number(digits)?, u64::MAX),
            (">", _) => (number(digits)?.checked_add(1)?, u64::MAX),
            ("<=", _) => (0, number(digits)?),
            ("<", _) => (0, number(digits)?.checked_sub(1)?),
            _ => return None,
        };
        (least <= most).then_some(Self { least, most })
    }
}

impl TryFrom<Scalar> for Count {
    type Error = String;

    fn try_from(Scalar(text): Scalar) -> Result<Self, String> {
        Self::parse(&text).ok_or_else(|| {
            format!("{text:?} is not a count; write 3, \">= 3\", \"<= 9\" or \"3..9\"")
        })
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.least, self.most) {
            (least, most) if least == most => write!(f, "{least}"),
            (least, u64::MAX) => write!(f, "at least {least}"),
            (0, most) => write!(f, "at most {most}"),
            (least, most) => write!(f, "{least} to {most}"),
        }
    }
}
