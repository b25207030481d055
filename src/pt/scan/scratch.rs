//! What one pass over a chunk leaves for the next.

/// The bytes that one word of a bitmap stands for. A chunk is a whole number of them.
pub const WORD: usize = 64;
/// The most bytes that go through each pass together.
pub const CHUNK: usize = 60 * WORD;

#[repr(C, align(64))]
pub struct Scratch {
    /// Of the packet that would start at each byte.
    pub classes: [u8; CHUNK],
    /// For the walks through one vector. Each is long enough for any byte to index it from any lane.
    pub walks: [[u8; 256 + 64]; 3],
    /// A bit for each byte whose packet would be wanted, or whose class is in doubt.
    pub marks: [u8; CHUNK / 8],
    /// A bit for each byte at which a packet does start.
    pub starts: [u8; CHUNK / 8],
}

impl Default for Scratch {
    fn default() -> Self {
        Self { classes: [0; _], walks: [[0; _]; _], marks: [0; _], starts: [0; _] }
    }
}
