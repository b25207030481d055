//! When a process started, and how much of it is in memory.

use super::ProcessReader;
use crate::guest::linux::{ReadError, error::need};
use crate::x86::{PAGE_SIZE, VirtAddr};

/// The counters of file, anonymous and shared pages. The one between them counts swap entries.
const RESIDENT_COUNTERS: [u64; 3] = [0, 1, 3];

impl ProcessReader<'_> {
    /// In nanoseconds since the boot.
    pub fn start_time(&self, task: VirtAddr) -> Result<u64, ReadError> {
        let layout = self.layout;
        Ok(self.space.u64(task + need!(layout.task_start))?)
    }

    /// In nanoseconds since 1970, by the guest's clock as it is set now.
    pub fn boot_time(&self) -> Result<i64, ReadError> {
        let (kernel, layout) = (self.kernel, self.layout);
        let clock = match layout.clock_data {
            Some(at) => kernel.variable("timekeeper_data").or(kernel.variable("tk_core"))? + at,
            // Before Linux 6.13, only this copy has a type with a name.
            None => kernel.variable("shadow_timekeeper")?,
        };
        let to_real = self.space.u64(clock + need!(layout.clock_to_real))?;
        Ok(to_real.wrapping_sub(self.space.u64(clock + need!(layout.clock_to_boot))?) as i64)
    }

    /// `VmRSS`, in bytes.
    pub fn resident_size(&self, mm: VirtAddr) -> Result<u64, ReadError> {
        let layout = self.layout;
        let mut pages = 0u64;
        for index in RESIDENT_COUNTERS {
            let count = match layout.mm_resident_words {
                Some(words) => self.space.u64(mm + words + index * 8)? as i64,
                None => {
                    let first = mm + need!(layout.mm_resident);
                    self.sum_of_counter(first + index * need!(layout.counter_size))?
                }
            };
            pages = pages.saturating_add(count.max(0) as u64);
        }
        Ok(pages.saturating_mul(PAGE_SIZE))
    }

    /// A `percpu_counter`'s total, with what each CPU has not yet added to it.
    fn sum_of_counter(&self, counter: VirtAddr) -> Result<i64, ReadError> {
        let (layout, memory) = (self.layout, self.space.memory);
        let mut sum = self.space.u64(counter + need!(layout.counter_total))? as i64;
        let Some(per_cpu) = layout.counter_per_cpu else { return Ok(sum) };
        let Some(per_cpu) = self.space.nullable(counter + per_cpu)? else { return Ok(sum) };
        let bases = self.per_cpu_bases.get_or_init(|| {
            let cpus = 0..self.kernel.possible_cpus(memory);
            cpus.filter_map(|cpu| self.kernel.per_cpu_base(memory, cpu).ok()).collect()
        });
        for &base in bases {
            sum = sum.wrapping_add((self.space.u32(base + per_cpu.0)? as i32).into());
        }
        Ok(sum)
    }
}
