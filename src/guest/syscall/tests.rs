//! The table itself, and copying and printing by it, with a process made in code.

use super::call::INDEX;
use super::table::{CALLS, CALLS_I386, SOCKET_CALLS};
use super::*;
use crate::trace::testing::Random;
use crate::trace::{Abi, Copied, GuestText, SyscallEnter, SyscallExit};
use crate::view::syscall::{Line, Style};
use std::collections::BTreeSet;
use syscalls::x86_64::Sysno;

const START: u64 = 0x1000;

/// Its memory starts at [`START`].
struct Fake(Vec<u8>);

impl Fake {
    fn rest(&self, address: u64) -> Option<&[u8]> {
        self.0.get(address.checked_sub(START)? as usize..)
    }
}

impl Process for Fake {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        buffer.copy_from_slice(self.rest(address)?.get(..buffer.len())?);
        Some(())
    }

    fn string(&self, address: u64, limit: usize) -> Option<Vec<u8>> {
        let rest = self.rest(address)?;
        Some(rest[..rest.iter().position(|&byte| byte == 0)?.min(limit)].to_vec())
    }

    fn file(&self, descriptor: i32) -> Option<GuestText> {
        Some(GuestText::from(&format!("/\x1b{descriptor}")))
    }
}

fn enter(call: Sysno, args: &[u64], memory: &[u8], limit: u32) -> (SyscallEnter, Reading) {
    let registers = std::array::from_fn(|at| args.get(at).copied().unwrap_or(0));
    copy_entry(&Fake(memory.into()), (Abi::X86_64, call as u32), &registers, 0, limit)
}

fn arguments(entry: &SyscallEnter, exit: &SyscallExit) -> String {
    Line::new(entry, Some(exit), Style::default()).arguments().join(", ")
}

#[test]
fn each_name_is_a_call_and_has_one_row() {
    for table in [CALLS, CALLS_I386] {
        let mut seen = BTreeSet::new();
        for name in table.iter().flat_map(|row| row.names.split_whitespace()) {
            let numbered = INDEX.numbered.iter().flatten().any(|entry| entry.0 == name);
            assert!((numbered || SOCKET_CALLS.contains(&name)) && seen.insert(name), "{name}");
        }
    }
}

#[test]
fn the_docs_list_the_calls_that_are_left_raw() {
    let mut raw = BTreeSet::new();
    for abi in [Abi::X86_64, Abi::I386] {
        let calls = (0..512).map(|number| Call::new(abi, number, &[], Copied::NOTHING));
        raw.extend(
            calls.filter(|call| call.is_raw() && !call.name.is_empty()).map(|call| call.name),
        );
    }
    let page = include_str!("../../../docs/system-calls.md");
    let section = page.split_once("## Calls left raw").unwrap().1;
    let listed: BTreeSet<_> = section.split('`').skip(1).step_by(2).collect();
    assert_eq!(listed, raw);
}

#[test]
fn a_buffer_is_kept_up_to_the_limit() {
    for (limit, shown) in [(0, "0x1000"), (4, "\"abcd\"..."), (6, "\"abcdef\""), (32, "\"abcdef\"")]
    {
        let (entry, reading) = enter(Sysno::write, &[1, START, 6], b"abcdefgh", limit);
        let kept: usize = entry.copied.memory.iter().map(|piece| piece.1.len()).sum();
        assert_eq!(kept, limit.min(6) as usize);
        let exit = reading.finish(&Fake(b"replaced".into()), 6, true);
        assert_eq!(arguments(&entry, &exit), format!("1, {shown}, 6"));
    }
}

#[test]
fn input_is_read_late_only_where_it_is_still_the_programs() {
    let late = |call, args: &[u64], ret, same_space| {
        let (entry, reading) = enter(call, args, b"", DEFAULT_BYTES);
        arguments(&entry, &reading.finish(&Fake(b"a\0\0\0\0\0\0\0".into()), ret, same_space))
    };
    let unreadable = "0x1000 /* unreadable */";
    assert_eq!(late(Sysno::write, &[1, START, 1], 1, true), "1, \"a\", 1");
    assert_eq!(late(Sysno::execve, &[START], -2, true), "\"a\", NULL, NULL");
    assert_eq!(late(Sysno::execve, &[START], 0, false), format!("{unreadable}, NULL, NULL"));
    // These put their output where their input was.
    assert_eq!(
        late(Sysno::readlink, &[START, START, 8], 1, true),
        format!("{unreadable}, \"a\", 8")
    );
    assert_eq!(
        late(Sysno::rt_sigprocmask, &[0, START, START, 8], 0, true),
        format!("SIG_BLOCK, {unreadable}, [HUP ABRT BUS], 8")
    );
}

#[test]
fn registers_alone_describe_some_calls() {
    let needs = |call: Sysno, args: &[u64]| {
        Call::new(Abi::X86_64, call as u32, args, Copied::NOTHING).needs_memory()
    };
    let futex =
        |operation: i32, timeout| needs(Sysno::futex, &[START, operation as u64, 1, timeout]);
    assert!(!needs(Sysno::getpid, &[]) && !needs(Sysno::mmap, &[START; 6]));
    assert!(needs(Sysno::read, &[0, START, 1]) && needs(Sysno::chdir, &[START]));
    assert!(futex(libc::FUTEX_WAIT, START));
    assert!(!futex(libc::FUTEX_WAIT, 0) && !futex(libc::FUTEX_WAKE, START));
}

#[test]
fn calls_are_chosen_by_name_and_class() {
    let choice = |events: &str, without: &str| {
        let list = |text: &str| text.split(',').map(String::from).collect::<Vec<_>>();
        let choice = Choice::new(&list(events), &list(without));
        let has = |call: Sysno| choice.has(Abi::X86_64, call as u32, 0);
        // The last is i386's socketcall(SYS_CONNECT).
        [has(Sysno::openat), has(Sysno::stat), has(Sysno::read), choice.has(Abi::I386, 102, 3)]
    };
    assert_eq!(choice("syscall:read,syscall:connect", ""), [false, false, true, true]);
    assert_eq!(choice("syscall:%file", "syscall:stat"), [true, false, false, false]);
    assert_eq!(choice("syscall:read,syscall", "syscall:%net"), [true, true, true, false]);
    let refusal = Selector::of_event("syscall:opneat").unwrap().unwrap_err().to_string();
    assert!(refusal.ends_with("did you mean syscall:openat?"), "{refusal}");
}

/// A pointer into the memory, a small number, a command, or anything.
fn word(random: &mut Random) -> u64 {
    match random.below(8) {
        0..3 => START + 4 * (random.next() % 140),
        3..6 => random.next() % 20,
        6 => 0x5400 + random.next() % 40,
        _ => random.next() >> random.below(64),
    }
}

fn process(random: &mut Random, abi: Abi) -> Fake {
    let width = Width::Long.bytes(abi);
    let words = (0..512 / width).map(|_| word(random).to_le_bytes());
    Fake(words.flat_map(|bytes| bytes.into_iter().take(width)).collect())
}

#[test]
fn any_call_prints_as_plain_text_whose_start_needs_no_return() {
    let mut random = Random(1);
    for round in 0..60_000 {
        let (abi, number) = ([Abi::X86_64, Abi::I386][round % 2], (round / 2 % 480) as u32);
        let registers = std::array::from_fn(|_| Width::Long.unsigned(abi, word(&mut random)));
        let limit = [0, 32, MAX_BYTES][random.below(3)];
        let before = process(&mut random, abi);
        let (mut entry, reading) = copy_entry(&before, (abi, number), &registers, START, limit);
        let ret = [word(&mut random) as i64, 1, 0, -14, -516][random.below(5)];
        let mut exit = reading.finish(&process(&mut random, abi), ret, true);
        // As in a damaged trace.
        if round % 7 == 0 {
            let output = exit.copied.iter_mut().flat_map(|copied| &mut copied.memory);
            for (_, bytes) in entry.copied.memory.iter_mut().chain(output) {
                bytes.resize(random.below(70), random.next() as u8);
            }
        }
        let style = Style { paths: true, ..Style::default() };
        let (mut early, mut whole) = (Vec::new(), Vec::new());
        let cut = Line::new(&entry, None, style).call(&mut early);
        let line = Line::new(&entry, Some(&exit), style);
        line.call(&mut whole);
        line.result(&mut whole);
        let text = whole.escape_ascii();
        assert!(whole.starts_with(&early[..cut]), "{text} after {}", early.escape_ascii());
        assert!(whole.iter().all(|byte| matches!(byte, b' '..=b'~')), "{text}");
    }
}

/// A process that may be asked for nothing but the file of one descriptor.
struct OnlyFile(Option<i32>);

impl Process for OnlyFile {
    fn read(&self, address: u64, _: &mut [u8]) -> Option<()> {
        self.string(address, 0).map(drop)
    }

    fn string(&self, address: u64, _: usize) -> Option<Vec<u8>> {
        assert_eq!(address, 0);
        None
    }

    fn file(&self, descriptor: i32) -> Option<GuestText> {
        assert_eq!(Some(descriptor), self.0);
        Some("pipe:[1]".into())
    }
}

/// An inline probe records such a call without an exit, and it is then decoded with a limit of zero.
#[test]
fn a_call_needs_no_more_than_its_needs_say() {
    let mut random = Random(3);
    let mut without_exit = BTreeSet::new();
    for (number, limit) in (0..NUMBERS).flat_map(|number| [(number, 0), (number, DEFAULT_BYTES)]) {
        let needs = Needs::of(number, limit);
        if needs.more || needs.descriptors.count_ones() > 1 {
            continue;
        }
        without_exit.insert((name(Abi::X86_64, number), needs.pointers, limit));
        for _ in 0..40 {
            let mut value = || [random.next() % 20, random.next()][random.below(4) / 3];
            let registers =
                std::array::from_fn(|at| if needs.pointers >> at & 1 == 0 { value() } else { 0 });
            let process =
                OnlyFile(needs.descriptors.checked_ilog2().map(|at| registers[at as usize] as i32));
            let call = (Abi::X86_64, number);
            let (entry, reading) = copy_entry(&process, call, &registers, 0, limit);
            let kept =
                std::array::from_fn(|at| if at < needs.registers { registers[at] } else { 0 });
            let (decoded, _) = copy_entry(&process, call, &kept, 0, 0);
            assert!(entry == decoded && !reading.has_more(), "{entry:?}");
            assert_eq!(reading.finish(&process, 1, true), SyscallExit::plain(1), "{entry:?}");
        }
    }
    for expected in [("getppid", 0, 32), ("mmap", 0, 32), ("read", 0, 0), ("read", 2, 32)] {
        assert!(
            without_exit.contains(&(expected.0.into(), expected.1, expected.2)),
            "{expected:?}"
        );
    }
}
