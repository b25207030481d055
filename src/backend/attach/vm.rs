//! One VM of another process: its vCPUs and RAM as KVM has them, and the kernel that it runs.

use super::AttachError;
use super::cache::CachedMemory;
use super::discover::{self, VCPU_FILE, Vmm};
use super::host_kernel::HostKernel;
use super::memory::VmMemory;
use super::pause::{PauseLog, Paused, Vcpu};
use super::process::Process;
use super::slots::{self, Slot, SlotLayout};
use crate::backend::kvm::PausedGuest;
use crate::guest::inspect;
use crate::guest::linux::{FindError, Kernel, Layout};
use crate::image::Blob;
use crate::util::lock;
use crate::x86::CpuState;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// `struct upid`: a number, and a pointer to its namespace.
const UPID_SIZE: u64 = 16;
/// The page tables that a vCPU had loaded can be freed while we search through them.
const FIND_TRIES: usize = 3;

/// Where the members that we read lie in the host's structures.
#[derive(Clone, Copy)]
pub struct HostLayout {
    /// From a task to its array of open files.
    files: [u64; 3],
    file_data: u64,
    task_pid: u64,
    pid_level: u64,
    pid_numbers: u64,
    vcpu_kvm: u64,
    vcpu_pid: u64,
    /// CR0, CR3, CR4 and EFER.
    control: [u64; 4],
    vcpu_count: u64,
    protected: u64,
    vm_type: Option<u64>,
    slots: SlotLayout,
}

impl HostLayout {
    #[rustfmt::skip]
    pub fn of(host: &HostKernel) -> Result<Self, AttachError> {
        let (
            [
                task_files, table, array, file_data, task_pid, pid_level, pid_numbers,
                vcpu_kvm, vcpu_pid, cr0, cr3, cr4, efer, vcpu_count, protected,
                memslots, generation, tree, node_index, node_size, left, right,
                nodes, first_page, pages, address, flags,
            ],
            [vm_type],
        ) = host.offsets_and_optional(
            [
                "task_struct.files", "files_struct.fdt", "fdtable.fd", "file.private_data",
                "task_struct.thread_pid", "pid.level", "pid.numbers",
                "kvm_vcpu.kvm", "kvm_vcpu.pid", "kvm_vcpu.arch.cr0", "kvm_vcpu.arch.cr3",
                "kvm_vcpu.arch.cr4", "kvm_vcpu.arch.efer", "kvm.online_vcpus",
                "kvm_vcpu.arch.guest_state_protected",
                "kvm.memslots", "kvm_memslots.generation", "kvm_memslots.gfn_tree",
                "kvm_memslots.node_idx", "rb_node", "rb_node.rb_left", "rb_node.rb_right",
                "kvm_memory_slot.gfn_node", "kvm_memory_slot.base_gfn", "kvm_memory_slot.npages",
                "kvm_memory_slot.userspace_addr", "kvm_memory_slot.flags",
            ],
            ["kvm.arch.vm_type"],
        )?;
        let slots = SlotLayout {
            memslots, generation, tree, node_index, node_size, children: [left, right],
            nodes, first_page, pages, address, flags,
        };
        Ok(Self {
            files: [task_files, table, array], file_data, task_pid, pid_level, pid_numbers,
            vcpu_kvm, vcpu_pid, control: [cr0, cr3, cr4, efer], vcpu_count, protected,
            vm_type, slots,
        })
    }

    /// The `struct kvm_vcpu` behind one of our own descriptors.
    fn vcpu_behind(&self, host: &HostKernel, fd: &OwnedFd) -> Result<u64, AttachError> {
        let mut array = host.own_task()?;
        for offset in self.files {
            array = host.member(array, offset)?;
        }
        host.member(host.member(array, 8 * fd.as_raw_fd() as u64)?, self.file_data)
    }

    /// The thread that last ran a vCPU, in our pid namespace and in the first.
    fn thread_of(&self, host: &HostKernel, vcpu: u64) -> Result<(u32, u32), AttachError> {
        let pid = host.member(vcpu, self.vcpu_pid)?;
        if pid == 0 {
            return Ok((0, 0));
        }
        let level_of = |pid| host.member(pid, self.pid_level).map(|level| level as u32);
        let ours = level_of(host.member(host.own_task()?, self.task_pid)?)?;
        if level_of(pid)? < ours {
            return Err(AttachError::PidNamespace);
        }
        let number = |level: u32| host.member(pid, self.pid_numbers + UPID_SIZE * u64::from(level));
        Ok((number(ours)? as u32, number(0)? as u32))
    }

    fn ram(
        &self,
        host: &HostKernel,
        process: &Process,
        kvm: u64,
    ) -> Result<Vec<Slot>, AttachError> {
        let is_readable = |slot: &Slot| process.read(slot.address, &mut [0]).is_ok();
        let slots = self.slots.read(host, kvm)?;
        if slots.iter().any(|slot| slot.is_guest_memfd() && !is_readable(slot)) {
            return Err(AttachError::Encrypted("guest_memfd"));
        }
        Ok(slots::ram_of(&slots, is_readable))
    }
}

pub fn memory_size(host: &HostKernel, layout: &HostLayout, vmm: &Vmm) -> Result<u64, AttachError> {
    let process = Arc::new(Process::open(vmm.pid)?);
    let vcpu = process.copy_descriptor(vmm.vcpus[0].1)?;
    let kvm = host.member(layout.vcpu_behind(host, &vcpu)?, layout.vcpu_kvm)?;
    Ok(VmMemory { slots: layout.ram(host, &process, kvm)?, process }.size())
}

pub struct AttachedVm {
    pub vmm: Vmm,
    pub vcpus: Vec<Vcpu>,
    pub memory: Arc<VmMemory>,
    pub host: HostKernel,
    /// For the types that `inspect print` and `type` show.
    pub vmlinux_file: Option<Blob>,
    layout: HostLayout,
    /// The address of its `struct kvm`.
    kvm: u64,
    /// How many vCPUs KVM had when we attached. It never takes one away.
    vcpu_count: u32,
    /// A vCPU's descriptor, which keeps KVM's structures from being freed.
    _descriptor: OwnedFd,
    vmlinux: Option<Layout>,
    kernel: Mutex<Option<Arc<Kernel>>>,
    pauses: Mutex<PauseLog>,
}

impl AttachedVm {
    /// `choice` is a pid or a name. `vmlinux` takes the place of the guest's own types.
    pub fn open(choice: &str, vmlinux: Option<Layout>) -> Result<Self, AttachError> {
        let vmm = discover::choose(choice)?;
        let host = HostKernel::open()?;
        let layout = HostLayout::of(&host)?;
        let process = Arc::new(Process::open(vmm.pid)?);
        let descriptor = process.copy_descriptor(vmm.vcpus[0].1)?;
        let kvm = host.member(layout.vcpu_behind(&host, &descriptor)?, layout.vcpu_kvm)?;
        let vcpu_count = host.member(kvm, layout.vcpu_count)? as u32;
        let vcpus = find_vcpus(&host, &layout, &process, &vmm, kvm)?;
        // This comes before any pause: KVM_RUN fails if it is asked for protected registers.
        let vm_type = layout.vm_type.map(|offset| host.member(kvm, offset)).transpose()?;
        let protected = host.member(vcpus[0].address, layout.protected)? as u8 != 0;
        if let Some(kind) = encryption(vm_type.unwrap_or(0) as u8, protected, vmm.uses_sev) {
            return Err(AttachError::Encrypted(kind));
        }
        let slots = layout.ram(&host, &process, kvm)?;
        if slots.is_empty() {
            return Err(AttachError::NoRam);
        }
        Ok(Self {
            vmm,
            vcpus,
            memory: Arc::new(VmMemory { process, slots }),
            host,
            vmlinux_file: None,
            layout,
            kvm,
            vcpu_count,
            _descriptor: descriptor,
            vmlinux,
            kernel: Mutex::default(),
            pauses: Mutex::default(),
        })
    }

    pub fn has_exited(&self) -> bool {
        self.memory.process.has_exited()
    }

    /// Holds every vCPU still, also one that was plugged in after we attached. A thread can have
    /// only one pause at a time.
    pub fn pause(&self) -> Result<Paused<'_>, AttachError> {
        if self.has_exited() {
            return Err(AttachError::VmmExited);
        }
        if !self.has_new_vcpu_thread()? {
            return self.pause_only(&self.vcpus);
        }
        let vmm = discover::choose(&self.vmm.pid.to_string())?;
        let process = &self.memory.process;
        self.pause_only(&find_vcpus(&self.host, &self.layout, process, &vmm, self.kvm)?)
    }

    /// Holds these vCPUs still, while the others run.
    pub fn pause_only(&self, vcpus: &[Vcpu]) -> Result<Paused<'_>, AttachError> {
        Paused::new(&self.memory.process, vcpus, &self.pauses)
    }

    pub fn longest_pause(&self) -> Duration {
        lock(&self.pauses).longest
    }

    /// As the last pause found it.
    pub fn is_paused_by_vmm(&self) -> bool {
        lock(&self.pauses).found_paused
    }

    /// The guest's kernel. The first call takes a short pause, and searches while the guest runs.
    pub fn kernel(&self) -> Result<Arc<Kernel>, AttachError> {
        if let Some(kernel) = self.known_kernel() {
            return Ok(kernel);
        }
        let mut found = self.find_kernel()?;
        for _ in 1..FIND_TRIES {
            if matches!(found, Err(FindError::NoKernel | FindError::NoKallsyms))
                && !self.is_paused_by_vmm()
            {
                found = self.find_kernel()?;
            }
        }
        Ok(lock(&self.kernel).insert(Arc::new(found?)).clone())
    }

    pub fn known_kernel(&self) -> Option<Arc<Kernel>> {
        lock(&self.kernel).clone()
    }

    fn find_kernel(&self) -> Result<Result<Kernel, FindError>, AttachError> {
        let vcpus = std::mem::take(&mut self.pause()?.registers);
        let memory = CachedMemory::new(&*self.memory);
        let find = |vcpus| {
            inspect::find_kernel(&PausedGuest { memory: &memory, vcpus }, self.vmlinux.as_ref())
        };
        if vcpus.is_empty() {
            // What KVM last saw is mostly still good, and saves a search of all memory.
            let cached = self.vcpus.iter().map(|vcpu| self.cached_control_registers(vcpu));
            if let Ok(kernel) = find(cached.collect::<Result<_, _>>()?) {
                return Ok(Ok(kernel));
            }
        }
        Ok(find(vcpus))
    }

    /// KVM's own copies, with no pause. EFER and the paging bits are current; CR3 may be old.
    pub fn cached_control_registers(&self, vcpu: &Vcpu) -> Result<CpuState, AttachError> {
        let [cr0, cr3, cr4, efer] =
            self.layout.control.map(|at| self.host.member(vcpu.address, at));
        Ok(CpuState { cr0: cr0?, cr3: cr3?, cr4: cr4?, efer: efer?, ..CpuState::default() })
    }

    /// Whether a vCPU has been added since we attached, or has come to run on another thread.
    pub fn has_new_vcpu_thread(&self) -> Result<bool, AttachError> {
        if self.host.member(self.kvm, self.layout.vcpu_count)? as u32 != self.vcpu_count {
            return Ok(true);
        }
        for vcpu in &self.vcpus {
            let (thread, _) = self.layout.thread_of(&self.host, vcpu.address)?;
            if thread != vcpu.thread && self.memory.process.has_thread(thread) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// It changes whenever a memory slot does.
    pub fn slot_generation(&self) -> Result<u64, AttachError> {
        self.layout.slots.generation(&self.host, self.kvm)
    }

    /// The slots of RAM as they are now.
    pub fn current_ram(&self) -> Result<Vec<Slot>, AttachError> {
        self.layout.ram(&self.host, &self.memory.process, self.kvm)
    }

    pub fn logs_dirty_pages(&self) -> Result<bool, AttachError> {
        Ok(self.current_ram()?.iter().any(Slot::logs_dirty_pages))
    }
}

fn find_vcpus(
    host: &HostKernel,
    layout: &HostLayout,
    process: &Process,
    vmm: &Vmm,
    kvm: u64,
) -> Result<Vec<Vcpu>, AttachError> {
    let maps = std::fs::read(format!("/proc/{}/maps", vmm.pid));
    let maps = maps.map_err(AttachError::io("read the VMM's mappings"))?;
    let maps = String::from_utf8_lossy(&maps);
    let mut vcpus: Vec<Vcpu> = Vec::new();
    for &(id, fd) in &vmm.vcpus {
        let address = layout.vcpu_behind(host, &process.copy_descriptor(fd)?)?;
        if host.member(address, layout.vcpu_kvm)? != kvm {
            return Err(AttachError::SeveralVms(vmm.pid));
        }
        // A VMM may hold a vCPU twice.
        if vcpus.last().is_some_and(|last| last.address == address) {
            continue;
        }
        let run_page = run_page_in(&maps, id);
        let (thread, global_thread) = match layout.thread_of(host, address)? {
            (thread, global) if run_page.is_some() && process.has_thread(thread) => {
                (thread, global)
            }
            _ => (0, 0),
        };
        let index = vcpus.len() as u16;
        vcpus.push(Vcpu { index, thread, global_thread, address, run_page: run_page.unwrap_or(0) });
    }
    Ok(vcpus)
}

/// Where the start of a vCPU's file is mapped. Later pages of it hold other things.
fn run_page_in(maps: &str, id: u32) -> Option<u64> {
    let file = format!("{VCPU_FILE}{id}");
    maps.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [range, _, "00000000", _, _, name] if name == file => {
            u64::from_str_radix(range.split_once('-')?.0, 16).ok()
        }
        _ => None,
    })
}

/// What keeps a guest's memory from the host, if anything does. The types are KVM_X86_*_VM.
fn encryption(vm_type: u8, has_protected_state: bool, uses_sev: bool) -> Option<&'static str> {
    match vm_type {
        0 if has_protected_state => Some("AMD SEV-ES"),
        0 => uses_sev.then_some("AMD SEV"),
        2..=4 => Some("AMD SEV"),
        5 => Some("Intel TDX"),
        _ => Some("a protected VM"),
    }
}
