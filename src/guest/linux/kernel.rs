//! A Linux kernel found in guest memory, and what it knows about its CPUs.

use super::{
    FindError, Layout, ReadError, Symbols,
    assumptions::{self, Declaration},
    btf::{self, Btf, BtfError},
    feature::{Check, Feature},
    image::{Image, KERNEL_MAP},
    infer,
    layout::Build,
    space::{Space, c_string},
};
use crate::x86::{
    CpuState, GuestText, PAGE_SIZE, PageTable, PagingMode, PhysAddr, PhysMemory, VirtAddr,
};

/// The variables that are read. Only CONFIG_KALLSYMS_ALL or a vmlinux file names them.
pub(super) const VARIABLES: &[&str] = &[
    "__cpu_online_mask",
    "__end_init_stack",
    "__end_init_task",
    "__per_cpu_end",
    "__per_cpu_offset",
    "__per_cpu_start",
    "__preempt_count",
    "__start_orc_unwind",
    "__start_orc_unwind_ip",
    "__stop_orc_unwind_ip",
    "__supported_pte_mask",
    "__top_init_kernel_stack",
    "__tracepoint_sched_waking",
    "_end",
    "_printk_rb_static_descs",
    "_printk_rb_static_infos",
    "boot_cpu_data",
    "btf_modules",
    "cpu_caps_set",
    "cr4_pinned_bits",
    "current_task",
    "early_top_pgt",
    "efi_mm",
    "gate_vma",
    "idle_threads",
    "idt_table",
    "init_mm",
    "init_pid_ns",
    "init_stack",
    "init_struct_pid",
    "init_task",
    "init_top_pgt",
    "jiffies_64",
    "kernel_set_to_readonly",
    "linux_banner",
    "log_buf",
    "log_buf_len",
    "log_first_idx",
    "log_next_idx",
    "modules",
    "net_namespace_list",
    "nr_cpu_ids",
    "nr_threads",
    "page_offset_base",
    "pcpu_hot",
    "pgd_list",
    "poking_mm",
    "prb",
    "printk_rb_static",
    "shadow_timekeeper",
    "special_mapping_vmops",
    "tcp_hashinfo",
    "timekeeper_data",
    "tk_core",
    "udp_table",
    "unix_socket_table",
    "vdso32_image",
    "vdso64_image",
    "vdso_image_32",
    "vdso_image_64",
    "vmemmap_base",
    "vsyscall_mode",
    "text_poke_mm",
    "total_forks",
    "vmcoreinfo_data",
    "vmcoreinfo_size",
];
/// X86_FEATURE_PTI, as a word and a bit of a capability array.
const FEATURE_PTI: (u64, u32) = (7, 11);
/// The largest CONFIG_NR_CPUS.
const MAX_CPUS: u32 = 8192;
const FIXED_DIRECT_MAP: VirtAddr = VirtAddr(0xffff_8880_0000_0000);
/// With CONFIG_X86_FRED, each kernel stack ends in two spare words.
const FRED_PADDING: u64 = 16;

/// What is fixed about a running kernel. Its methods read the rest from the memory they are given.
#[derive(Debug, Clone)]
pub struct Kernel {
    /// The kernel's own root, `init_top_pgt`, which no process can take away.
    pub tables: PageTable,
    /// As in /proc/version.
    pub banner: GuestText,
    pub symbols: Symbols,
    /// Absent if it is not known for certain; [`Kernel::layout_origin`] then says why.
    pub layout: Option<Layout>,
    origin: String,
    pub(super) checks: Vec<Check>,
    pub(super) declarations: Vec<Declaration>,
    pub(super) init_task: VirtAddr,
    /// The bit of `thread_info.flags` that marks a 32-bit address space.
    pub(super) addr32_flag: Option<u64>,
    /// From the base of a kernel stack to the registers saved from user mode.
    pub(super) user_frame_offset: Option<u64>,
    pub(super) special_mapping_ops: Option<VirtAddr>,
    /// The number of `PG_uptodate`, where BTF gives it.
    pub(super) up_to_date_bit: Option<u32>,
    per_cpu_offsets: Option<VirtAddr>,
    current_task: Option<VirtAddr>,
    forced_features: Option<VirtAddr>,
}

impl Kernel {
    /// Finds the kernel that `cpu` maps, at any time from `start_kernel` on. Copies of other
    /// kernels in RAM are never looked at. `text_hint`, any address in the kernel's text, makes
    /// the search shorter; `vmlinux` takes the place of the kernel's own BTF.
    pub fn find(
        memory: &dyn PhysMemory,
        cpu: &CpuState,
        text_hint: Option<VirtAddr>,
        vmlinux: Option<&Layout>,
    ) -> Result<Self, FindError> {
        Self::mapped_by(memory, cpu.page_table(), text_hint, vmlinux)
    }

    pub fn mapped_by(
        memory: &dyn PhysMemory,
        tables: PageTable,
        text_hint: Option<VirtAddr>,
        vmlinux: Option<&Layout>,
    ) -> Result<Self, FindError> {
        if !matches!(tables.mode, PagingMode::Level4 | PagingMode::Level5) {
            return Err(FindError::NoKernel);
        }
        let (image, symbols) = Image::find(memory, tables, text_hint).or_else(|error| {
            // PTI's user root may map only the entry code. The kernel's root is the page below.
            let root = PhysAddr(tables.root.0 & !PAGE_SIZE);
            if root == tables.root {
                return Err(error);
            }
            Image::find(memory, PageTable { root, ..tables }, text_hint).map_err(|_| error)
        })?;
        Self::in_image(&image, symbols, tables.mode, vmlinux)
    }

    pub(super) fn in_image(
        image: &Image,
        mut symbols: Symbols,
        mode: PagingMode,
        vmlinux: Option<&Layout>,
    ) -> Result<Self, FindError> {
        let build = vmlinux.and_then(|layout| layout.build.as_ref());
        if let Some(build) = build.filter(|_| symbols.address("init_task").is_none()) {
            symbols = with_variables(&symbols, build).ok_or(FindError::NoKallsyms)?;
        }
        let need = |name| symbols.address(name).ok_or(FindError::MissingSymbol(name));
        let init_task = need("init_task")?;
        let tables = PageTable { mode, root: image.physical(need("init_top_pgt")?) };
        let banner = image.bytes(need("linux_banner")?, 512)?;
        let banner = GuestText::from(c_string(&banner).trim_ascii_end());
        if build.is_some_and(|build| !build.banner.is_empty() && build.banner != banner.as_bytes())
        {
            return Err(FindError::WrongVmlinux { running: banner.to_string() });
        }
        let blob = read_btf(image, &symbols);
        let btf = blob.as_deref().map_err(BtfError::clone).and_then(Btf::parse);
        let (mut layout, mut origin) = match vmlinux {
            Some(layout) => (Some(layout.clone()), "DWARF".to_owned()),
            None => own_layout(image, &symbols, &btf),
        };
        let mut checks = infer::Evidence { image, symbols: &symbols }.check(layout.as_ref());
        let mut declarations = Vec::new();
        if let Ok(btf) = &btf {
            checks.extend(assumptions::check_types(btf));
            declarations = assumptions::check_parameters(btf);
        }
        for check in checks.iter().filter(|check| check.feature == Feature::Processes) {
            if let Err(cause) = &check.outcome {
                layout = None;
                origin = cause.to_string();
            }
        }
        // From 6.2 to 6.14 the pointer is the first member of `pcpu_hot`.
        let in_hot = layout.as_ref().and_then(|layout| layout.hot_current_task).unwrap_or(0);
        let hot = || symbols.address("pcpu_hot").map(|hot| hot + in_hot);
        Ok(Self {
            tables,
            banner,
            layout,
            origin,
            checks,
            declarations,
            init_task,
            addr32_flag: infer::addr32_flag(image, &symbols),
            user_frame_offset: user_frame_offset(&symbols),
            special_mapping_ops: symbols.address("special_mapping_vmops"),
            up_to_date_bit: btf.ok().and_then(|btf| btf.enumerator("PG_uptodate")),
            per_cpu_offsets: symbols.address("__per_cpu_offset"),
            current_task: symbols.address("current_task").or_else(hot),
            forced_features: symbols.address("cpu_caps_set"),
            symbols,
        })
    }

    /// Whether `cpu` runs this kernel, and not another that kexec has started since.
    pub fn is_mapped_by(&self, memory: &dyn PhysMemory, cpu: &CpuState) -> bool {
        let Some(banner) = self.symbols.address("linux_banner") else { return false };
        let place = self.tables.translate(memory, banner);
        let loaded = cpu.page_table();
        // PTI's user root may map only the entry code. The kernel's root is the page below.
        let paired = PageTable { root: PhysAddr(loaded.root.0 & !PAGE_SIZE), ..loaded };
        let mut text = vec![0; self.banner.as_bytes().len()];
        loaded.mode == self.tables.mode
            && [loaded, paired].iter().any(|tables| tables.translate(memory, banner) == place)
            && self.tables.read(memory, banner, &mut text).is_ok()
            && text == self.banner.as_bytes()
    }

    /// Whether the banner names a release before `major.minor`.
    pub(super) fn is_older_than(&self, major: u32, minor: u32) -> bool {
        let release = self.banner.as_bytes().strip_prefix(b"Linux version ").unwrap_or_default();
        let parts = release.split(|byte| !byte.is_ascii_digit());
        let mut numbers = parts.map(|digits| str::from_utf8(digits).ok()?.parse::<u32>().ok());
        numbers.next().flatten().zip(numbers.next().flatten()).is_some_and(|it| it < (major, minor))
    }

    /// "BTF", "DWARF" or "inferred"; or, without a layout, why there is none.
    pub fn layout_origin(&self) -> &str {
        &self.origin
    }

    /// Whether page-table isolation is on, so that each process has a pair of roots.
    pub fn pti(&self, memory: &dyn PhysMemory) -> bool {
        // No processor reports this feature: the kernel forces it, and notes that in a plain array.
        let (word, bit) = FEATURE_PTI;
        let features = self.forced_features.map(|array| self.space(memory).u32(array + word * 4));
        features.is_some_and(|word| word.is_ok_and(|word| word >> bit & 1 != 0))
    }

    /// What the GS base is while the kernel runs on its CPU number `cpu`.
    pub fn per_cpu_base(&self, memory: &dyn PhysMemory, cpu: usize) -> Result<VirtAddr, ReadError> {
        match self.per_cpu_offsets {
            Some(offsets) => Ok(self.space(memory).pointer(offsets + cpu as u64 * 8)?),
            // Without CONFIG_SMP, per-CPU variables are plain ones.
            None => Ok(VirtAddr(0)),
        }
    }

    /// Whether the variable `name` at `address` has one copy for each CPU. Those of modules come
    /// right after the kernel's own.
    pub fn is_per_cpu(&self, name: &str, address: VirtAddr) -> bool {
        const ROOM_FOR_MODULES: u64 = 64 << 10;
        let room = if self.symbols.address(name).is_some() { 0 } else { ROOM_FOR_MODULES };
        let [start, end] = ["__per_cpu_start", "__per_cpu_end"].map(|it| self.symbols.address(it));
        start.zip(end).is_some_and(|(start, end)| (start..end + room).contains(&address))
    }

    /// How many CPUs the kernel has made room for.
    pub fn possible_cpus(&self, memory: &dyn PhysMemory) -> usize {
        let count =
            self.symbols.address("nr_cpu_ids").and_then(|at| self.space(memory).u32(at).ok());
        count.unwrap_or(1).min(MAX_CPUS) as usize
    }

    /// The task that runs on CPU number `cpu`.
    pub fn current_task(&self, memory: &dyn PhysMemory, cpu: usize) -> Result<VirtAddr, ReadError> {
        Ok(VirtAddr(memory.read_u64(self.current_task_place(memory, cpu)?)?))
    }

    /// The idle task of CPU number `cpu`.
    pub fn idle_task(&self, memory: &dyn PhysMemory, cpu: usize) -> Option<VirtAddr> {
        let base = self.per_cpu_base(memory, cpu).ok()?;
        self.space(memory).nullable(base + self.symbols.address("idle_threads")?.0).ok()?
    }

    /// The kernel's number for the CPU that `cpu` is. It keeps it in a segment's limit, for the vDSO.
    pub fn cpu_number(&self, memory: &dyn PhysMemory, cpu: &CpuState) -> Option<usize> {
        const GDT_ENTRY_CPUNODE: u64 = 15;
        const PRESENT: u64 = 1 << 47;
        let entry = self.space(memory).u64(VirtAddr(cpu.gdt.base) + GDT_ENTRY_CPUNODE * 8).ok()?;
        (entry & PRESENT != 0).then_some(entry as usize & 0xfff)
    }

    /// The notes that the kernel keeps for the readers of its dumps, once it has made them.
    pub fn vmcoreinfo(&self, memory: &dyn PhysMemory) -> Option<Vec<u8>> {
        let space = self.space(memory);
        let text = space.pointer(self.symbols.address("vmcoreinfo_data")?).ok()?;
        let size = space.u64(self.symbols.address("vmcoreinfo_size")?).ok()?;
        space.bytes(text, size.min(16 * PAGE_SIZE) as usize).ok().filter(|text| !text.is_empty())
    }

    /// Where the kernel maps physical address zero, and all RAM after it.
    pub fn direct_map(&self, memory: &dyn PhysMemory) -> Option<VirtAddr> {
        let base = match self.symbols.address("page_offset_base") {
            Some(variable) => self.space(memory).pointer(variable).ok()?,
            None => FIXED_DIRECT_MAP,
        };
        let root = self.tables.root;
        (self.tables.translate(memory, base + root.0) == Ok(root)).then_some(base)
    }

    /// From a CPU's GS base to the pointer to the task that it runs.
    pub fn current_task_offset(&self) -> Option<u64> {
        Some(self.current_task?.0)
    }

    /// Where the pointer to the task that runs on CPU number `cpu` lies.
    pub fn current_task_place(
        &self,
        memory: &dyn PhysMemory,
        cpu: usize,
    ) -> Result<PhysAddr, ReadError> {
        let variable = self.current_task.ok_or(ReadError::MissingSymbol("current_task"))?;
        Ok(self.tables.translate(memory, self.per_cpu_base(memory, cpu)? + variable.0)?)
    }

    pub(super) fn space<'a>(&self, memory: &'a dyn PhysMemory) -> Space<'a> {
        Space { memory, tables: self.tables, direct_map: None }
    }

    pub(super) fn known_layout(&self) -> Result<&Layout, ReadError> {
        self.layout.as_ref().ok_or_else(|| ReadError::NoLayout(self.origin.clone()))
    }

    pub(super) fn variable(&self, name: &'static str) -> Result<VirtAddr, ReadError> {
        self.symbols.address(name).ok_or(ReadError::MissingSymbol(name))
    }
}

/// Adds the variables of a vmlinux file, moved as KASLR moved the text.
fn with_variables(symbols: &Symbols, build: &Build) -> Option<Symbols> {
    let slide = symbols.address("_stext")?.0.wrapping_sub(build.text);
    symbols.with_data(build.variables.iter().map(|(name, address)| {
        let moves = KERNEL_MAP.contains(address);
        (name.as_str(), address.wrapping_add(if moves { slide } else { 0 }))
    }))
}

/// The layout that the kernel's memory gives, and where it came from or why there is none.
fn own_layout(
    image: &Image,
    symbols: &Symbols,
    btf: &Result<Btf, BtfError>,
) -> (Option<Layout>, String) {
    let no_btf = match btf.as_ref().map_err(BtfError::clone).and_then(Btf::layout) {
        Ok(layout) => return (Some(layout), "BTF".to_owned()),
        Err(error) => error,
    };
    match infer::layout(image, symbols) {
        Ok(layout) => (Some(layout), "inferred".to_owned()),
        Err(unsure) => (
            None,
            format!("{no_btf}, and {unsure}; pass --vmlinux, or set CONFIG_DEBUG_INFO_BTF=y"),
        ),
    }
}

pub(super) fn read_btf(image: &Image, symbols: &Symbols) -> Result<Vec<u8>, BtfError> {
    const BOUNDS: [(&str, &str); 2] = [
        ("__start_BTF", "__stop_BTF"),
        ("_binary__btf_vmlinux_bin_start", "_binary__btf_vmlinux_bin_end"),
    ];
    let bounds = |&(start, end)| symbols.address(start).zip(symbols.address(end));
    let (start, end) = BOUNDS.iter().find_map(bounds).ok_or(BtfError::Absent)?;
    let length = end.0.saturating_sub(start.0).min(btf::MAX_BYTES);
    image.bytes(start, length as usize).map_err(BtfError::Unreadable)
}

/// The first task's stack is as large as any other, and the linker marks both its ends.
fn user_frame_offset(symbols: &Symbols) -> Option<u64> {
    let start = symbols.address("init_stack")?.0;
    if let Some(frame) = symbols.address("__top_init_kernel_stack") {
        return frame.0.checked_sub(start);
    }
    let end = symbols.address("__end_init_stack").or_else(|| symbols.address("__end_init_task"))?;
    let size = end.0.checked_sub(start)?;
    let padding = symbols.address("asm_fred_entrypoint_user").map_or(0, |_| FRED_PADDING);
    size.checked_sub(super::PtRegs::SIZE + padding)
}
