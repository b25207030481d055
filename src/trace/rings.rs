//! The raw records of inline probes, on their way from the guest's rings to the side that decodes them.

/// What the rings held at one moment.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RingContents {
    /// The trace's clock and the guest's TSC at that moment.
    pub clock_ns: u64,
    pub tsc: u64,
    pub tsc_khz: u32,
    pub rings: Vec<VcpuRecords>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct VcpuRecords {
    pub vcpu: u16,
    /// The position in the ring at which the bytes start.
    pub first: u32,
    pub bytes: Vec<u8>,
    /// Whether the guest has put the ring's head where no stub would.
    pub bad_head: bool,
    /// As the vCPU's last exit showed them.
    pub cr0: u64,
    pub cr4: u64,
    pub efer: u64,
    /// The tracer's time before the first record.
    pub tracer_ns: u64,
}
