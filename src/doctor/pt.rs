//! The doctor's test of Intel PT: the demo guest counts its own changes of CR3, and PT has to
//! show as many.

use super::check::{Check, record_demo};
use crate::analysis::{Analysis, pt};
use crate::backend::HostChoice;
use crate::backend::kvm::sources::pt::PtHost;
use crate::capture::PtMode;
use crate::session::{PtOptions, RecordOptions, SessionOptions};
use anyhow::{Context, ensure};

/// Enough for the demo's start and its first switches; it takes a few tenths of a second.
const STEPS: u64 = 20_000;

pub fn checks() -> Vec<Check> {
    let hardware = match PtHost::find() {
        Ok(_) => match (try_mode(PtMode::Cr3), try_mode(PtMode::Flow)) {
            (Ok(cr3), Ok(flow)) => Ok(format!("{cr3}; {flow}")),
            (Ok(passed), Err(error)) | (Err(error), Ok(passed)) => {
                Err(error.context(format!("{passed}, but")))
            }
            (Err(error), Err(_)) => Err(error),
        },
        Err(error) => Err(error.into()),
    };
    vec![check("intel-pt", hardware), check("pt-soft", try_mode(PtMode::Soft))]
}

fn check(name: &'static str, outcome: anyhow::Result<String>) -> Check {
    let message = outcome.as_ref().err().map(|error| format!("{error:#}")).unwrap_or_default();
    // Our errors end with their fix.
    let (reason, fix) = message.split_once("; ").unwrap_or((&message, ""));
    Check::new(name, outcome.map_err(|_| reason.into()), fix)
}

fn try_mode(mode: PtMode) -> anyhow::Result<String> {
    let folder = crate::util::ScratchFolder::new_in(&std::env::temp_dir())?;
    let path = folder.path().join("trace");
    let steps = (mode == PtMode::Soft).then_some(STEPS);
    let pt = Some(PtOptions { mode, buffer_bytes: None, snapshot: false, steps });
    let options = SessionOptions::recording(RecordOptions { pt, ..<_>::default() }, &path);
    let demo = record_demo(HostChoice::Native, options)?;
    let console = String::from_utf8_lossy(&demo.console);
    let counted =
        console.rsplit_once("cr3_switches=").and_then(|(_, count)| count.trim().parse().ok());
    let counted: u64 = counted.context("the demo guest did not print its count")?;
    let mut reader = pt::open(&path)?;
    let mut analysis = Analysis::new(reader.header());
    while let Some(event) = reader.next_event()? {
        analysis.feed(event);
    }
    let (seen, lost, name) = (analysis.cr3_switches(), analysis.findings.lost, mode.name());
    ensure!(
        seen == counted,
        "--pt {name} showed {seen} changes of CR3, with {lost} losses, and the demo guest counted \
         {counted}; please report this, with the trace of `guestscope record --pt {name}`"
    );
    let ran = analysis.total().instructions;
    ensure!(
        mode == PtMode::Cr3 || ran > 0,
        "--pt {name} showed no instruction, with {lost} losses; please report this, with the \
         trace of `guestscope record --pt {name}`"
    );
    let mut detail = format!("--pt {name} showed the demo guest's {counted} changes of CR3");
    detail.extend((ran > 0).then(|| format!(", and {ran} instructions with {lost} gaps")));
    Ok(detail)
}
