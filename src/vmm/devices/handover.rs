//! What a restored guest's init fetches through the mailbox: the date, a seed and its run's files.
//! `guest-images/linux/warm.c` is the other side.

use crate::image::Blob;
use crate::util::lock;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::SystemTime;
use zerocopy::IntoBytes;

/// For the guest's random generator.
pub type Seed = [[u8; 32]; 2];

struct Offer {
    seed: Seed,
    files: Blob,
    /// How much of `files` init has fetched.
    fetched: usize,
}

#[derive(Default)]
pub struct Handover {
    ready: AtomicBool,
    offer: Mutex<Option<Offer>>,
}

impl Handover {
    /// Whether init has said that it is ready: to be saved or, after an offer, to run its program.
    pub fn is_ready(&self) -> bool {
        self.ready.load(SeqCst)
    }

    pub fn offer(&self, seed: Seed, files: Blob) {
        *lock(&self.offer) = Some(Offer { seed, files, fetched: 0 });
        self.ready.store(false, SeqCst);
    }

    pub(super) fn set_ready(&self) {
        *lock(&self.offer) = None;
        self.ready.store(true, SeqCst);
    }

    /// A `struct timespec`, and then the `struct rand_pool_info` of RNDADDENTROPY.
    pub(super) fn date_and_seed(&self) -> Vec<u8> {
        let Some(Offer { seed, .. }) = *lock(&self.offer) else { return Vec::new() };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let date = [now.as_secs(), now.subsec_nanos().into()];
        let bytes = size_of::<Seed>() as u32;
        [date.as_bytes(), [8 * bytes, bytes].as_bytes(), seed.as_flattened()].concat()
    }

    /// Shows `deliver` what is left of the files. It returns how much the guest has taken.
    pub(super) fn fetch_files(&self, deliver: impl FnOnce(&[u8]) -> usize) -> usize {
        let Some(offer) = &mut *lock(&self.offer) else { return 0 };
        let taken = deliver(&offer.files[offer.fetched..]);
        offer.fetched += taken;
        taken
    }
}
