//! The answers of `inspect check`, `print` and `type`, for people.

use super::{CheckStatus, Checks, MemberLayout, Printed, TypeLayout, TypedValue};
use crate::util::or_dash;
use serde_json::Value;
use std::io::{Result, Write};

pub fn checks(out: &mut dyn Write, answer: &Checks) -> Result<()> {
    for check in &answer.checks {
        let status = match check.status {
            CheckStatus::Passed => "ok",
            CheckStatus::Failed => "FOUND",
            CheckStatus::NotChecked => "not checked",
        };
        writeln!(out, "{:<17} {status:<12} {}", check.check, check.detail)?;
        for finding in answer.findings.iter().filter(|finding| finding.check == check.check) {
            writeln!(out, "  {}", finding.text)?;
        }
    }
    let count = |status| answer.checks.iter().filter(|check| check.status == status).count();
    let [passed, failed, not_checked] =
        [CheckStatus::Passed, CheckStatus::Failed, CheckStatus::NotChecked].map(count);
    writeln!(out, "{passed} passed, {failed} found something, {not_checked} not checked")
}

pub fn typed_value(out: &mut dyn Write, value: &TypedValue) -> Result<()> {
    if let Some(of_type) = &value.of_type {
        write!(out, "({of_type}) ")?;
    }
    nested_value(out, value, 0)?;
    writeln!(out)
}

/// Eight bytes are a guess at the size of a variable without a type.
pub fn untyped_note(printed: &Printed) -> Option<String> {
    let is_guess = printed.value.of_type.is_none() && printed.value.address.is_some();
    is_guess.then(|| {
        "its type is unknown, so these are its first 8 bytes; add a type such as :s32 or :string, \
         cast it, or pass --vmlinux (a kernel needs CONFIG_DEBUG_INFO_BTF=y for casts)"
            .to_owned()
    })
}

fn is_compound(value: &TypedValue) -> bool {
    value.members.is_some() || value.elements.is_some()
}

fn nested_value(out: &mut dyn Write, value: &TypedValue, indent: usize) -> Result<()> {
    let Some(parts) = value.members.as_ref().or(value.elements.as_ref()) else {
        return write!(out, "{}", scalar(value));
    };
    if parts.is_empty() || value.elements.is_some() && !parts.iter().any(is_compound) {
        let mut shown: Vec<_> = parts.iter().map(scalar).collect();
        shown.extend(value.cut.then(|| "...".to_owned()));
        return write!(out, "{{{}}}", shown.join(", "));
    }
    writeln!(out, "{{")?;
    let inner = indent + 2;
    for (index, part) in parts.iter().enumerate() {
        write!(out, "{:inner$}", "")?;
        match &part.name {
            Some(name) => write!(out, "{name} = ")?,
            None if value.elements.is_some() => write!(out, "[{index}] = ")?,
            None => {}
        }
        nested_value(out, part, inner)?;
        writeln!(out)?;
    }
    if value.cut {
        writeln!(out, "{:inner$}...", "")?;
    }
    write!(out, "{:indent$}}}", "")
}

fn scalar(value: &TypedValue) -> String {
    let mut words = Vec::new();
    match &value.value {
        Value::Null => {}
        Value::String(hex) => words.push(hex.clone()),
        number => words.push(number.to_string()),
    }
    words.extend(value.symbol.as_ref().map(|symbol| format!("<{symbol}>")));
    words.extend(value.string.as_ref().map(|string| format!("\"{string}\"")));
    words.extend(value.cut.then(|| "...".to_owned()));
    if words.is_empty() { "?".to_owned() } else { words.join(" ") }
}

pub fn type_layout(out: &mut dyn Write, layout: &TypeLayout) -> Result<()> {
    write!(out, "{}", layout.name)?;
    if let Some(other) = &layout.same_as {
        write!(out, " = {other}")?;
    }
    match layout.size {
        Some(size) => writeln!(out, ", size {size}")?,
        None => writeln!(out)?,
    }
    for enumerator in &layout.enumerators {
        writeln!(out, "  {} = {}", enumerator.name, enumerator.value)?;
    }
    if !layout.members.is_empty() {
        writeln!(out, "{:>8} {:>6}  MEMBER", "OFFSET", "SIZE")?;
    }
    members(out, &layout.members, 0)
}

fn members(out: &mut dyn Write, list: &[MemberLayout], indent: usize) -> Result<()> {
    for member in list {
        let (offset, size, width) = match member.bit_offset.zip(member.bits) {
            Some((bit, bits)) => (format!("{}:{bit}", member.offset), None, format!(" : {bits}")),
            None => (member.offset.to_string(), member.size, String::new()),
        };
        let (size, declaration) = (or_dash(size), &member.declaration);
        writeln!(out, "{offset:>8} {size:>6}  {:indent$}{declaration}{width}", "")?;
        members(out, &member.members, indent + 2)?;
    }
    Ok(())
}
