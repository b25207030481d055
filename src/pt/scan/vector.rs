//! The byte operations that framing needs, for AVX2 and AVX-512. A value of either type proves
//! that the processor has its instructions, so the operations are safe to call.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

/// Operations on vectors of bytes. A lane is sixteen of them.
pub trait Simd: Copy {
    type V: Copy;
    const LEN: usize;

    /// Compiles `work`, which has to be inlined, for these instructions.
    fn run<T>(self, work: impl FnOnce() -> T) -> T;

    fn load(self, bytes: &[u8]) -> Self::V;
    fn store(self, bytes: &mut [u8], value: Self::V);
    fn all(self, byte: u8) -> Self::V;
    /// The same sixteen bytes in each lane.
    fn lanes(self, lane: [u8; 16]) -> Self::V;
    /// Indexes within each lane by the low four bits, or gives 0 if the top bit is set.
    fn pick(self, table: Self::V, index: Self::V) -> Self::V;
    fn and(self, a: Self::V, b: Self::V) -> Self::V;
    fn or(self, a: Self::V, b: Self::V) -> Self::V;
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    /// The bits of `a` that `b` lacks.
    fn without(self, a: Self::V, b: Self::V) -> Self::V;
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// 0xff where equal, else 0.
    fn equal(self, a: Self::V, b: Self::V) -> Self::V;
    /// `set` where the top bit of `choice` is, else `clear`.
    fn select(self, choice: Self::V, set: Self::V, clear: Self::V) -> Self::V;
    /// The high four bits of each byte.
    fn high(self, a: Self::V) -> Self::V;
    /// The top bit of each byte.
    fn top_bits(self, a: Self::V) -> u64;
    /// 0xff for each bit that is set, else 0. There are as many bits as a vector has bytes.
    fn spread(self, bits: &[u8]) -> Self::V;
    /// Adds the bytes of `a` to the 64-bit words of `sums`.
    fn accumulate(self, sums: Self::V, a: Self::V) -> Self::V;

    /// The low four bits of each byte.
    #[inline(always)]
    fn low(self, a: Self::V) -> Self::V {
        self.and(a, self.all(15))
    }

    #[inline(always)]
    fn is(self, a: Self::V, byte: u8) -> Self::V {
        self.equal(a, self.all(byte))
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], index: Self::V) -> Self::V {
        self.pick(self.lanes(table), index)
    }
}

/// Each method's body is intrinsics of the implementing type's instruction set.
macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty { $body:expr })*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` exists only where the processor has these instructions. Loads and
            // stores are unaligned, and go through slices that are first cut to their length.
            unsafe { $body }
        }
    )*};
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let bits = is_x86_feature_detected!("bmi1") && is_x86_feature_detected!("popcnt");
        (bits && is_x86_feature_detected!("avx2")).then_some(Self(()))
    }
}

impl Simd for Avx2 {
    type V = __m256i;
    const LEN: usize = 32;

    #[inline(always)]
    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,bmi1,popcnt")]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `detect` has found these features.
        unsafe { enabled(work) }
    }

    methods! {
        fn load(bytes: &[u8]) -> __m256i { _mm256_loadu_si256(bytes[..32].as_ptr().cast()) }
        fn store(bytes: &mut [u8], value: __m256i) -> () {
            _mm256_storeu_si256(bytes[..32].as_mut_ptr().cast(), value)
        }
        fn all(byte: u8) -> __m256i { _mm256_set1_epi8(byte as i8) }
        fn lanes(lane: [u8; 16]) -> __m256i {
            _mm256_broadcastsi128_si256(_mm_loadu_si128(lane.as_ptr().cast()))
        }
        fn pick(table: __m256i, index: __m256i) -> __m256i { _mm256_shuffle_epi8(table, index) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn add(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi8(a, b) }
        fn without(a: __m256i, b: __m256i) -> __m256i { _mm256_andnot_si256(b, a) }
        fn max(a: __m256i, b: __m256i) -> __m256i { _mm256_max_epu8(a, b) }
        fn equal(a: __m256i, b: __m256i) -> __m256i { _mm256_cmpeq_epi8(a, b) }
        fn select(choice: __m256i, set: __m256i, clear: __m256i) -> __m256i {
            _mm256_blendv_epi8(clear, set, choice)
        }
        fn high(a: __m256i) -> __m256i {
            _mm256_and_si256(_mm256_srli_epi16::<4>(a), _mm256_set1_epi8(15))
        }
        fn top_bits(a: __m256i) -> u64 { u64::from(_mm256_movemask_epi8(a) as u32) }
        fn spread(bits: &[u8]) -> __m256i {{
            const EACH: i64 = 0x0101_0101_0101_0101;
            let byte = _mm256_setr_epi64x(0, EACH, 2 * EACH, 3 * EACH);
            let bit = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
            let bits = i32::from_le_bytes(bits.as_chunks().0[0]);
            let copies = _mm256_shuffle_epi8(_mm256_set1_epi32(bits), byte);
            _mm256_cmpeq_epi8(_mm256_and_si256(copies, bit), bit)
        }}
        fn accumulate(sums: __m256i, a: __m256i) -> __m256i {
            _mm256_add_epi64(sums, _mm256_sad_epu8(a, _mm256_setzero_si256()))
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        Avx2::detect().filter(|_| is_x86_feature_detected!("avx512bw")).map(|_| Self(()))
    }
}

impl Simd for Avx512 {
    type V = __m512i;
    const LEN: usize = 64;

    #[inline(always)]
    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512bw,bmi1,popcnt")]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `detect` has found these features.
        unsafe { enabled(work) }
    }

    methods! {
        fn load(bytes: &[u8]) -> __m512i { _mm512_loadu_si512(bytes[..64].as_ptr().cast()) }
        fn store(bytes: &mut [u8], value: __m512i) -> () {
            _mm512_storeu_si512(bytes[..64].as_mut_ptr().cast(), value)
        }
        fn all(byte: u8) -> __m512i { _mm512_set1_epi8(byte as i8) }
        fn lanes(lane: [u8; 16]) -> __m512i {
            _mm512_broadcast_i32x4(_mm_loadu_si128(lane.as_ptr().cast()))
        }
        fn pick(table: __m512i, index: __m512i) -> __m512i { _mm512_shuffle_epi8(table, index) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn add(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi8(a, b) }
        fn without(a: __m512i, b: __m512i) -> __m512i { _mm512_andnot_si512(b, a) }
        fn max(a: __m512i, b: __m512i) -> __m512i { _mm512_max_epu8(a, b) }
        fn equal(a: __m512i, b: __m512i) -> __m512i {
            _mm512_movm_epi8(_mm512_cmpeq_epi8_mask(a, b))
        }
        fn select(choice: __m512i, set: __m512i, clear: __m512i) -> __m512i {
            _mm512_mask_blend_epi8(_mm512_movepi8_mask(choice), clear, set)
        }
        fn high(a: __m512i) -> __m512i {
            _mm512_and_si512(_mm512_srli_epi16::<4>(a), _mm512_set1_epi8(15))
        }
        fn top_bits(a: __m512i) -> u64 { _mm512_movepi8_mask(a) }
        fn spread(bits: &[u8]) -> __m512i {
            _mm512_movm_epi8(u64::from_le_bytes(bits.as_chunks().0[0]))
        }
        fn accumulate(sums: __m512i, a: __m512i) -> __m512i {
            _mm512_add_epi64(sums, _mm512_sad_epu8(a, _mm512_setzero_si512()))
        }
    }
}
