//! What a question about many processes could not read. It goes on with the others.

use crate::guest::linux::{ReadError, TaskInfo};

const SHOWN: usize = 20;

#[derive(Default)]
pub(super) struct Warnings {
    lines: Vec<String>,
    more: usize,
}

/// Whether every other process would fail in the same way.
pub(super) fn is_about_the_kernel(error: &ReadError) -> bool {
    use ReadError::*;
    matches!(error, UnknownOffset(_) | NoLayout(_) | MissingSymbol(_) | TurnedOff(_))
}

impl Warnings {
    pub fn add(&mut self, line: String) {
        match self.lines.len() {
            _ if self.lines.contains(&line) => {}
            ..SHOWN => self.lines.push(line),
            _ => self.more += 1,
        }
    }

    /// The value, or else None and a warning. What the kernel as a whole lacks is an error.
    pub fn keep<T>(
        &mut self,
        what: &str,
        task: &TaskInfo,
        outcome: Result<T, ReadError>,
    ) -> Result<Option<T>, ReadError> {
        match outcome {
            Ok(value) => Ok(Some(value)),
            Err(error) if is_about_the_kernel(&error) => Err(error),
            Err(error) => {
                self.add(format!("cannot read the {what} of process {}: {error}", task.pid));
                Ok(None)
            }
        }
    }

    pub fn finish(mut self) -> Vec<String> {
        if self.more > 0 {
            self.lines.push(format!("{} more parts could not be read", self.more));
        }
        self.lines
    }
}
