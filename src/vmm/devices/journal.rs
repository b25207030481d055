//! The guest's accesses to our devices during its boot. No device has served a request by then, so
//! the same accesses bring new devices into the same state, and print the boot's messages again.

use crate::util::lock;
use serde::{Deserialize, Serialize};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A quiet boot makes a few thousand, and each byte on the console takes two or three.
const MAX_ACCESSES: usize = 1 << 20;

/// Reading a device's memory changes nothing, so that is left out.
#[derive(Debug, Serialize, Deserialize)]
pub enum Access {
    PortRead { port: u16, length: u16 },
    PortWrite { port: u16, data: Vec<u8> },
    MemoryWrite { address: u64, data: Vec<u8> },
}

#[derive(Default)]
pub struct Journal {
    is_open: AtomicBool,
    accesses: Mutex<Vec<Access>>,
}

impl Journal {
    pub fn open(&self) {
        self.is_open.store(true, Relaxed);
    }

    /// None if there were too many.
    pub fn close(&self) -> Option<Vec<Access>> {
        let accesses = std::mem::take(&mut *lock(&self.accesses));
        self.is_open.swap(false, Relaxed).then_some(accesses)
    }

    pub(super) fn note(&self, access: impl FnOnce() -> Access) {
        if self.is_open.load(Relaxed) {
            let mut accesses = lock(&self.accesses);
            accesses.push(access());
            self.is_open.store(accesses.len() < MAX_ACCESSES, Relaxed);
        }
    }
}
