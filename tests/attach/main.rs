//! `--attach` and `list` on guests of a real QEMU, against the guests' own /proc and QEMU's monitor.

pub mod bed;
mod check;
#[path = "../common/mod.rs"]
pub mod common;
mod inspect;
mod libvirt;
mod patch;
mod processes;
mod recording;
mod safety;
