//! Kernels built in code, in the layouts of releases that the tests cannot boot, and damaged ones.

pub mod fixture;
mod stock;

use super::{FindError, Kernel, Layout, ReadError, btf};
use crate::guest::inspect::{Answer, Inspector, Question, Scope};
use crate::trace::testing::Random;
use crate::util::testing::{folder_with, shell};
use crate::x86::{MemoryError, VirtAddr};
use fixture::{FORMATS, Guest, TEXT, offsets};

#[test]
fn every_kallsyms_layout_is_recognised() {
    for format in FORMATS {
        for extra in [0, 1, 255] {
            let guest = Guest::with(format, extra);
            crate::internals::fuzz::seed("kallsyms", &guest.lines());
            let kernel = guest.kernel();
            let found: Vec<_> =
                kernel.symbols.iter().map(|(name, at)| (name.to_owned(), at.0)).collect();
            let built: Vec<_> =
                guest.symbols.iter().map(|(name, at)| (name[1..].to_owned(), *at)).collect();
            assert!(found == built, "{format:?} with {extra} more symbols");
            assert_eq!(kernel.layout_origin(), "BTF");
            assert_eq!(kernel.current_task(&guest, 0), Ok(guest.task(1)), "{format:?}");
        }
    }
}

#[test]
fn functions_include_clones_but_not_split_off_parts() {
    let symbols = Guest::new().kernel().symbols;
    let at = |offset| VirtAddr(TEXT + offset);
    assert_eq!(symbols.functions("work"), [(at(0x10), 0x10), (at(0x20), 0x10), (at(0x50), 0x10)]);
    assert_eq!(symbols.address("work.cold"), Some(at(0x30)));
    assert_eq!(symbols.address("wor"), None);
    assert_eq!(symbols.resolve(at(0x2f)), Some(("work.isra.0", at(0x20))));
    assert_eq!(symbols.resolve(at(0)), Some(("startup_64", at(0))));
    for outside in [0x40_0000, TEXT - 1, 0xffff_ffff_c000_0000] {
        assert_eq!(symbols.resolve(VirtAddr(outside)), None, "{outside:#x}");
    }
}

#[test]
fn a_kernel_that_the_vcpu_does_not_map_is_not_found() {
    let mut guest = Guest::new();
    guest.cpu[0].cr3 = 0x2000;
    assert_eq!(Kernel::find(&guest, &guest.cpu[0], None, None).err(), Some(FindError::NoKernel));
}

#[test]
fn a_task_list_with_a_loop_ends_with_a_message() {
    let mut guest = Guest::new();
    assert_eq!(guest.kernel().tasks(&guest).unwrap().len(), 3);
    let second = guest.task(2) + offsets::TASKS;
    guest.put(guest.task(3) + offsets::TASKS, second.0);
    let error = guest.kernel().tasks(&guest).unwrap_err();
    assert_eq!(error, ReadError::Loop { what: "task list", at: second });
    assert!(error.to_string().starts_with("the kernel's task list is damaged: it loops at 0x"));
}

#[test]
fn a_pointer_outside_ram_ends_the_walk_and_keeps_what_was_read() {
    let mut guest = Guest::new();
    guest.put(guest.task(2) + offsets::TASKS, fixture::MAPPED_OUTSIDE_RAM);
    let mut tasks = Vec::new();
    let error = guest.kernel().collect_tasks(&guest, &mut tasks).unwrap_err();
    assert!(matches!(error, ReadError::BadPointer { cause: MemoryError::OutsideRam(_), .. }));
    assert!(error.to_string().contains("outside the guest's RAM"));
    assert_eq!(tasks.iter().map(|task| task.pid).collect::<Vec<_>>(), [1, 2]);
}

#[test]
fn btf_cut_short_anywhere_gives_no_layout_and_says_why() {
    let whole = fixture::btf();
    let layout = |blob| btf::Btf::parse(blob)?.layout();
    assert_eq!(layout(&whole).unwrap().task_comm, offsets::COMM);
    for length in 3..whole.len() {
        assert_eq!(layout(&whole[..length]), Err(btf::BtfError::CutShort));
    }
    let mut guest = Guest::new();
    guest.write(guest.symbol("__start_BTF") + 12, &u32::MAX.to_le_bytes());
    let kernel = guest.kernel();
    assert_eq!(kernel.layout, None);
    let message = kernel.tasks(&guest).unwrap_err().to_string();
    for part in ["its BTF is cut short", "cannot be inferred with certainty", "--vmlinux"] {
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn a_name_with_escape_codes_or_invalid_utf8_stays_text() {
    let mut guest = Guest::new();
    guest.write(guest.task(1) + offsets::COMM, b"\x1b[2J\xff\nsixteen-by-and-more");
    let kernel = guest.kernel();
    let answer = Inspector::new(&guest, Ok(&kernel)).answer(&Question::Processes, Scope::Pid(1));
    let mut shown = Vec::new();
    crate::guest::inspect::text::write(&mut shown, &answer.unwrap()).unwrap();
    assert!(String::from_utf8(shown).unwrap().ends_with(" [\\x1b[2J\\xff\\nsixteen-by]\n"));
}

#[test]
fn without_types_the_questions_about_processes_name_the_config_line() {
    let guest = Guest::new();
    let kernel = guest.kernel();
    let ask = |question| Inspector::new(&guest, Ok(&kernel)).answer(&question, Scope::Machine);
    for question in [Question::Files, Question::Sockets, Question::Credentials] {
        assert!(ask(question).unwrap_err().to_string().contains("CONFIG_DEBUG_INFO_BTF=y"));
    }
    let Ok(Answer::Processes(list)) = ask(Question::Processes) else { panic!("no list") };
    assert_eq!((list.processes.len(), list.processes[0].uid), (3, None));
    assert!(list.warnings.last().unwrap().starts_with("not shown: uid, start time; "));
    assert!(list.warnings.last().unwrap().contains("CONFIG_DEBUG_INFO_BTF=y"));
}

#[test]
fn a_process_that_is_unlinked_from_the_list_is_flagged() {
    let mut guest = Guest::new();
    guest.put(guest.task(1) + offsets::TASKS, guest.task(3).0 + offsets::TASKS);
    let kernel = guest.kernel();
    let answer = Inspector::new(&guest, Ok(&kernel)).answer(&Question::Processes, Scope::Machine);
    let Ok(Answer::Processes(list)) = answer else { panic!("{answer:?}") };
    let found: Vec<_> = list.processes.iter().map(|p| (p.pid, p.found_in.as_deref())).collect();
    assert_eq!(found, [(1, None), (2, Some("pid table")), (3, None)]);
}

#[test]
fn the_list_of_mappings_before_the_maple_tree_is_read() {
    let mut guest = Guest::new();
    let [mm, first, second] = [0; 3].map(|_| guest.allocate(64));
    guest.put(mm + offsets::MMAP, first.0);
    guest.put_all(first, &[0x1000, 0x3000, second.0, 0x5]);
    guest.put_all(second, &[0x7000, 0x8000, 0, 0x83]);
    let kernel = guest.kernel();
    let all = kernel.mappings(&guest, mm).unwrap();
    let shown: Vec<_> =
        all.iter().map(|found| (found.range.clone(), found.permissions())).collect();
    assert_eq!(shown, [(0x1000..0x3000, "r-xp".into()), (0x7000..0x8000, "rw-s".into())]);
    assert_eq!(kernel.mapping_at(&guest, mm, VirtAddr(0x7000)), Ok(Some(all[1].clone())));
    assert_eq!(kernel.mapping_at(&guest, mm, VirtAddr(0x3000)), Ok(None));
    guest.put(second + 16, first.0);
    assert!(matches!(kernel.mappings(&guest, mm), Err(ReadError::Loop { .. })));
}

#[test]
fn the_log_of_kernels_before_5_10_is_read_across_its_wrap() {
    let mut guest = Guest::new();
    let buffer = guest.allocate(128);
    for (at, time, text) in [(64, 5, b"older"), (0, 9, b"newer")] {
        guest.put_all(buffer + at, &[time, 24 | 5 << 16 | 3 << 61]);
        guest.write(buffer + at + 16, text);
    }
    let values =
        [("log_buf", buffer.0), ("log_buf_len", 128), ("log_first_idx", 64), ("log_next_idx", 24)];
    for (name, value) in values {
        guest.put(guest.symbol(name), value);
    }
    let log = guest.kernel().log(&guest).unwrap();
    let log: Vec<_> =
        log.iter().map(|line| (line.time_ns, line.level, line.text.to_string())).collect();
    assert_eq!(log, [(5, 3, "older".into()), (9, 3, "newer".into())]);
    guest.put(guest.symbol("log_next_idx"), 25);
    assert!(guest.kernel().log(&guest).is_err());
}

#[test]
fn mutated_kernels_never_panic_or_hang() {
    use Question::*;
    let mut guest = Guest::new();
    let used = guest.used();
    let mut random = Random(7);
    let mut found = 0;
    for _ in 0..600 {
        let changes = [0; 3].map(|_| (used[random.below(used.len())], random.next() as u8));
        for (at, bits) in changes {
            guest.ram[at] ^= bits;
        }
        if let Ok(kernel) = Kernel::find(&guest, &guest.cpu[0], None, None) {
            found += 1;
            let print = Print { expression: "init_task".into() };
            let layout = Type { name: "task_struct".into() };
            for question in [Processes, Registers, Backtrace, Log, Check, print, layout] {
                let _ = Inspector::new(&guest, Ok(&kernel)).answer(&question, Scope::Machine);
            }
        }
        for (at, bits) in changes {
            guest.ram[at] ^= bits;
        }
    }
    assert!((60..600).contains(&found), "{found} of 600 mutants were still kernels");
}

/// gcc's `offsetof` is the witness: the program holds each offset in a symbol's size.
#[test]
fn dwarf_gives_the_compilers_offsets() {
    use object::{Object, ObjectSymbol};
    let source = r#"
        typedef struct { long flags; union { int pad; struct { long pcount, run_delay; }; }; } info;
        struct list_head { void *next, *prev; };
        struct task_struct {
            volatile long state; int bits : 3; const info sched_info; struct list_head tasks;
            struct mm_struct *mm; int pid, tgid; void *real_parent; char comm[16];
        } init_task;
        struct mm_struct { long before; struct { char a[100]; void *pgd; }; } init_mm;
        const char linux_banner[] = "Linux version 0\n";
        char delay[__builtin_offsetof(struct task_struct, sched_info.run_delay)];
        char comm[__builtin_offsetof(struct task_struct, comm)];
        char pgd[__builtin_offsetof(struct mm_struct, pgd)];
        void _start(void) {}"#;
    let folder = folder_with([("k.c", source)]);
    let compile = |flags: &str| {
        shell(folder.path(), &format!("cc -nostdlib -static k.c -o k {flags}"));
        std::fs::read(folder.path().join("k")).unwrap()
    };
    for flags in ["-gdwarf-4", "-gdwarf-5 -gz"] {
        let file = compile(flags);
        let elf = object::File::parse(&file[..]).unwrap();
        let size = |name| elf.symbol_by_name(name).unwrap().size();
        let layout = Layout::from_vmlinux(&file).unwrap();
        assert_eq!(layout.task_run_delay, Some(size("delay")));
        assert_eq!((layout.task_comm, layout.mm_pgd), (size("comm"), size("pgd")));
        assert_eq!((layout.task_state, layout.vma_file), (Some(0), None));
        let guest = Guest::new();
        let other = Kernel::find(&guest, &guest.cpu[0], None, Some(&layout));
        assert!(matches!(other, Err(FindError::WrongVmlinux { .. })));
    }
    let refusal = |file: &[u8]| Layout::from_vmlinux(file).unwrap_err().to_string();
    assert!(refusal(&compile("")).contains("no debug information"));
    assert!(refusal(b"MZ").contains("not a bzImage"));
}
