//! Paths inside the guest: their normal form, and which of them the user may write to.

use super::ImageError;
use crate::util::path_text;

/// The working folder of the guest's program.
pub const WORK: &str = "/work";

/// The path without `.`, `..` and outer slashes. As in the kernel, `..` stops at the root.
pub fn normal(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

/// A relative path starts in the program's working folder.
pub fn in_guest(path: &str) -> String {
    let base = if path.starts_with('/') { "" } else { WORK };
    format!("/{}", normal(&format!("{base}/{path}")))
}

/// [`in_guest`], for a place that the user wrote.
pub fn checked_path(path: &str) -> Result<String, ImageError> {
    let place = in_guest(path);
    let length = |text| path_text::bytes(text).len();
    let reason = if path.split('/').any(|part| part == "..") {
        "`..` is not allowed; give the place from the guest's root"
    } else if path.contains('\0') {
        "it has a NUL character"
    } else if length(path) > 4000 || path.split('/').any(|part| length(part) > 255) {
        "it is too long for Linux"
    } else if ["proc", "sys", "dev", ".guestscope"].map(Some).contains(&place.split('/').nth(1)) {
        "/proc, /sys, /dev and /.guestscope belong to the system"
    } else {
        return Ok(place);
    };
    Err(ImageError::GuestPath { path: path.escape_debug().to_string(), reason })
}
