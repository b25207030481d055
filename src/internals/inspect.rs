//! Drives the readers of kernels, dumps, page tables and the control socket with arbitrary bytes.

use crate::backend::{Frame, kvm::PausedGuest};
use crate::guest::dump::Core;
use crate::guest::inspect::{Answer, Inspector, Question, Scope, find_kernel, text};
use crate::target::Target;
use crate::x86::{CpuState, PageTable, PagingMode, PhysAddr, PhysMemory, VirtAddr, bits};

fn ask_everything(target: &dyn Target) {
    let kernel = find_kernel(target, None);
    let address = || "rip+8".to_owned();
    let read =
        Question::Read { address: address(), length: 64, disassemble: true, skip_absent: false };
    use Question::*;
    let questions =
        [Registers, Processes, Modules, Log, Backtrace, Translate { address: address() }, read];
    let scoped = questions.iter().flat_map(|it| [(it, Scope::Machine), (it, Scope::Pid(1))]);
    let print = Print { expression: "init_task".into() };
    let layout = Type { name: "task_struct".into() };
    let scoped = scoped.chain([&Check, &print, &layout].map(|it| (it, Scope::Machine)));
    for (question, scope) in scoped.chain([(&Maps, Scope::Pid(1))]) {
        if let Ok(answer) = Inspector::new(target, kernel.as_ref()).answer(question, scope) {
            let mut output = answer.to_json(None).into_bytes();
            text::write(&mut output, &answer).unwrap();
            assert!(!output.contains(&0x1b), "an escape code got through");
        }
    }
}

/// A line of memory, behind its 16-bit number. Leaving out the empty ones makes each mutation count.
pub const LINE: usize = 64;

/// Takes `data` as the lines of a kernel's image at 0xffffffff9a000000: kallsyms, BTF and all that
/// they lead to.
pub fn kallsyms(data: &[u8]) {
    let mut ram = vec![0; 4096 * LINE];
    for [low, high, line @ ..] in data.as_chunks::<{ LINE + 2 }>().0 {
        let number = usize::from(u16::from_le_bytes([*low, *high])) % 4096;
        ram[number * LINE..][..LINE].copy_from_slice(line);
    }
    let root = ram.len() as u64;
    for (index, entry) in [(511, root + 0x1001), (510, root + 0x2001), (208, 0x81)] {
        ram.extend((0..512).flat_map(|at| if at == index { entry } else { 0 }.to_le_bytes()));
    }
    let (cr0, cr4, efer) = (bits::CR0_PE | bits::CR0_PG, bits::CR4_PAE, bits::EFER_LMA);
    let cpu = CpuState { cr0, cr3: root, cr4, efer, ..CpuState::default() };
    ask_everything(&PausedGuest { memory: &ram, vcpus: vec![cpu] });
}

/// Takes `data` as the structures of a kernel's processes, files and sockets.
pub fn processes(data: &[u8]) {
    use Question::*;
    let (ram, kernel) = crate::guest::linux::process::fuzz::machine(data);
    let guest = PausedGuest { memory: &ram, vcpus: Vec::new() };
    let inspector = Inspector::new(&guest, Ok(&kernel));
    let read =
        Read { address: "0x2ff0".into(), length: 0x7000, disassemble: false, skip_absent: true };
    let of_all =
        [ProcessTree, Environment, Files, Sockets, Credentials].map(|it| (it, Scope::Machine));
    for (question, scope) in
        of_all.into_iter().chain([Registers, Maps, read].map(|it| (it, Scope::Pid(7))))
    {
        if let Ok(mut answer) = inspector.answer(&question, scope) {
            if let Answer::Bytes(read) = &mut answer {
                read.bytes.0.truncate(64);
            }
            let mut output = answer.to_json(None).into_bytes();
            text::write(&mut output, &answer).unwrap();
            assert!(!output.contains(&0x1b), "an escape code got through");
        }
    }
    inspector.process_core(7).ok();
}

pub fn core_file(data: &[u8]) {
    if let Ok(core) = Core::parse(data) {
        core.record_bytes();
        ask_everything(&core);
    }
}

/// Unpacks the first pages of each run too, which no question about these bytes would reach.
pub fn kdump_file(data: &[u8]) {
    let Ok(core) = Core::parse(data) else { return };
    for ram in core.ram().into_iter().take(64) {
        for page in ram.step_by(4096).take(64) {
            let is_read = core.read_u64(PhysAddr(page)).is_ok();
            assert!(is_read || core.first_damaged().is_some() || data.starts_with(b"\x7fELF"));
        }
    }
    ask_everything(&core);
}

/// Takes `data` as RAM with its root at zero, and its first words as addresses.
pub fn page_walk(data: &[u8]) {
    let ram = data.to_vec();
    let old = [true, false].map(|large_pages| PagingMode::Bits32 { large_pages });
    for mode in old.into_iter().chain([PagingMode::Pae, PagingMode::Level4, PagingMode::Level5]) {
        let tables = PageTable::new(mode, 0);
        for address in data.as_chunks().0.iter().take(16).map(|word| u64::from_le_bytes(*word)) {
            tables.read_some(&ram, VirtAddr(address), &mut [0; 64]);
            tables.pages(&ram, address..=address.saturating_add(1 << 22), |page| {
                assert_eq!(tables.translate(&ram, page.address), Ok(page.physical));
                true
            });
        }
    }
}

/// Takes `data` as what one end of a control socket has sent.
pub fn control_socket(mut data: &[u8]) {
    while let Ok(frame) = Frame::read(&mut data) {
        frame.write(&mut std::io::sink()).unwrap();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Request;
    use crate::capture::CaptureConfig;
    use crate::guest::dump::{DumpFile, DumpHeader};

    /// Gives `drive` copies of `seed` with a few of its first `span` bytes changed.
    fn mutate(target: &str, seed: &[u8], span: usize, drive: fn(&[u8])) {
        crate::internals::fuzz::seed(target, seed);
        let mut random = crate::trace::testing::Random(11);
        for round in 0..1500 {
            let mut data = seed.to_vec();
            random.damage_with_extremes(&mut data[..span], 1 + round % 4);
            drive(&data);
        }
    }

    #[test]
    fn mutated_dumps_tables_and_frames_never_panic() {
        let tables: Vec<u8> = (0..1024u64).flat_map(|at| (at % 3 * 0x1001).to_le_bytes()).collect();
        mutate("page_walk", &tables, 256, page_walk);

        let folder = tempfile::tempdir().unwrap();
        let machine = PausedGuest { memory: &tables, vcpus: vec![CpuState::default()] };
        let path = folder.path().join("core");
        let file = DumpFile::create(&path, DumpHeader::of(&machine, None)).unwrap();
        file.finish(Some(&mut &b"record"[..])).unwrap();
        let dump = std::fs::read(path).unwrap();
        assert!(Core::parse(&dump).is_ok());
        mutate("core_file", &dump, 256, core_file);
        mutate("core_file", &dump, 2048, core_file);

        let mut frames = Vec::new();
        let config = Box::new(CaptureConfig { events: vec!["switch".into()], ..<_>::default() });
        for request in [Request::StartCapture(config), Request::Input(vec![1; 9]), Request::Quit] {
            Frame::Request(request).write(&mut frames).unwrap();
        }
        mutate("control_socket", &frames, frames.len(), control_socket);
    }
}
