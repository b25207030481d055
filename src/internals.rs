//! What the benchmarks and fuzz targets reach into. It changes without notice.

mod bare;
mod boot;
pub mod fuzz;
mod inspect;
mod rings;
mod trace_file;

pub use crate::x86::{PageTable, PagingMode, PhysAddr, PhysMemory, Reg, RegValues, VirtAddr};
pub use bare::bare_exit_loop;
pub use boot::{load_program, stock_kernel};

pub mod pt {
    pub use crate::pt::{
        code::Image,
        flow::{Block, Context, Mark, Sink},
        follow::{Follower, count_instructions},
        input::{Data, Input},
        packet::Kind,
        parallel::Split,
        scan::Engine,
        stats::Stats,
        switches::for_each_switch,
    };
}

pub mod trace {
    pub use crate::trace::*;
}

pub mod inspecting {
    pub use crate::guest::dump::Core;
    pub use crate::guest::inspect::{Inspector, Question, Scope, find_kernel};
}
