//! Questions about an address space: its mappings, its page tables, and the bytes at an address.

use super::names::Names;
use super::process::Pages;
use super::registers::paging_name;
use super::{
    AbsentRange, Answer, Bytes, Hex, HexBytes, InspectError, Inspector, Instruction, Level,
    MAX_READ, MappedRange, PageRange, PageRanges, Scope, Translation,
};
use crate::guest::linux::TaskInfo;
use crate::guest::linux::resident::{self, Residence};
use crate::x86::pages::Access;
use crate::x86::{MemoryError, PAGE_SIZE, PageTable, PagingMode, PhysAddr, Reg, VirtAddr};
use iced_x86::{Decoder, DecoderError, DecoderOptions, Formatter};

const MAX_RANGES: usize = 1 << 18;
/// The flags of an entry at any level, and those that only a page's has.
const ENTRY_FLAGS: [(u32, &str); 7] =
    [(0, "P"), (1, "RW"), (2, "US"), (3, "PWT"), (4, "PCD"), (5, "A"), (63, "NX")];
const PAGE_FLAGS: [(u32, &str); 2] = [(6, "D"), (8, "G")];

/// Reads `0x1f`, `31`, or bare hex as kernels print it.
pub fn parse_number(text: &str) -> Option<u64> {
    let text = text.replace('_', "").to_ascii_lowercase();
    let bare_hex = text.len() == 16 || text.len() >= 8 && text.contains(char::is_alphabetic);
    match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => u64::from_str_radix(&text, if bare_hex { 16 } else { 10 }).ok(),
    }
}

impl Inspector<'_> {
    /// A thread of `pid` that has an address space, or failing that any of them.
    fn with_space(&self, pid: u32) -> Result<TaskInfo, InspectError> {
        let best = self.threads_of(pid)?.into_iter().max_by_key(|task| task.root.is_some());
        best.ok_or(InspectError::NoProcess(pid))
    }

    /// The page tables that `scope` means, for an address in the kernel's half or not.
    pub fn tables(&self, scope: Scope, kernel_half: bool) -> Result<PageTable, InspectError> {
        let loaded = self.mode_of(scope)?;
        let mode = self.linux.map_or(loaded, |kernel| kernel.tables.mode);
        let tables = match (scope, self.linux) {
            (Scope::Machine, Ok(kernel)) if kernel_half => kernel.tables,
            (Scope::Machine | Scope::Vcpu(_), _) => return Ok(self.vcpu_of(scope)?.page_table()),
            (Scope::Cr3(cr3), _) => PageTable::new(mode, cr3),
            (Scope::Pid(pid), Ok(kernel)) => match self.with_space(pid)?.root {
                Some(root) => PageTable { mode, root: PhysAddr(root) },
                None if kernel_half => kernel.tables,
                None => return Err(InspectError::NoAddressSpace(pid)),
            },
            (Scope::Pid(pid), Err(_)) => {
                let process = self.processes(scope)?.processes.pop();
                let root = process.and_then(|process| process.cr3);
                PageTable::new(mode, root.ok_or(InspectError::NoAddressSpace(pid))?.0)
            }
        };
        match self.target.read_u64(tables.root) {
            Err(MemoryError::OutsideRam(root)) => Err(InspectError::RootOutsideRam(root.0)),
            _ => Ok(tables),
        }
    }

    /// The tables that user code runs on. PTI marks all of user space as not executable in the
    /// kernel's root of a pair, so for a process these are the other root.
    fn users_tables(&self, scope: Scope) -> Result<PageTable, InspectError> {
        let tables = self.tables(scope, false)?;
        let paired =
            matches!(scope, Scope::Pid(_)) && self.linux.is_ok_and(|it| it.pti(self.target));
        Ok(PageTable { root: tables.root + if paired { PAGE_SIZE } else { 0 }, ..tables })
    }

    /// The names of the process that `scope` means, and the width of its code.
    fn names(&self, scope: Scope) -> Result<(Names<'_>, Option<u8>), InspectError> {
        let task = match scope {
            Scope::Pid(pid) if self.linux.is_ok() => Some(self.with_space(pid)?),
            Scope::Vcpu(index) => self.running_task(index),
            _ => None,
        };
        let (mm, bits) = task.map_or((None, None), |task| (task.mm, task.bits));
        Ok((Names::new(self, mm), bits))
    }

    /// `reg` of the vCPU that `scope` means, or as a thread that is not running has saved it.
    fn register(&self, scope: Scope, reg: Reg) -> Result<Option<u64>, InspectError> {
        match self.registers_of(scope) {
            Err(InspectError::NotRunning(id)) => self.saved_register(id, reg).map(Some),
            cpu => Ok(cpu?.get(reg)),
        }
    }

    /// Evaluates a number, a register or a symbol, with an optional `+OFFSET` or `-OFFSET`.
    fn evaluate(&self, text: &str, scope: Scope, names: &mut Names) -> Result<u64, InspectError> {
        let mut refusal = None;
        let mut term = |term: &str| {
            let name = term.trim_start_matches(['$', '%']);
            let register = Reg::ALL.iter().find(|reg| reg.name().eq_ignore_ascii_case(name));
            let value = register.and_then(|&reg| {
                self.register(scope, reg).map_err(|why| refusal = Some(why)).ok()?
            });
            parse_number(term).or(value).or_else(|| names.address(term))
        };
        // An oops prints `symbol+offset/size`.
        let expression = text.split('/').next().unwrap_or(text).trim();
        let value = match expression.rfind(['+', '-']).map(|at| expression.split_at(at)) {
            None => term(expression),
            Some((base, offset)) => {
                term(base.trim()).zip(parse_number(offset[1..].trim())).map(|(base, by)| {
                    base.wrapping_add(if offset.starts_with('-') { by.wrapping_neg() } else { by })
                })
            }
        };
        let unknown = || InspectError::UnknownAddress(text.escape_debug().to_string());
        value.ok_or_else(|| refusal.unwrap_or_else(unknown))
    }

    pub(super) fn mappings(&self, pid: u32) -> Result<Answer, InspectError> {
        let (kernel, task) = (self.kernel("listing mappings")?, self.with_space(pid)?);
        let mm = task.mm.ok_or(InspectError::NoAddressSpace(pid))?;
        let mut mappings = kernel.mappings(self.target, mm)?;
        mappings.extend(kernel.vsyscall_mapping(self.target).filter(|_| task.bits == Some(64)));
        let mappings = mappings.iter().map(|mapping| MappedRange {
            start: Hex(mapping.range.start),
            end: Hex(mapping.range.end),
            permissions: mapping.permissions(),
            offset: Hex(mapping.offset),
            device: format!("{:02x}:{:02x}", mapping.device.0, mapping.device.1),
            inode: mapping.inode,
            path: mapping.path.as_ref().map(Into::into),
        });
        Ok(Answer::Mappings { mappings: mappings.collect() })
    }

    pub(super) fn page_ranges(&self, scope: Scope) -> Result<PageRanges, InspectError> {
        let tables = self.users_tables(scope)?;
        if let Err(error) = self.target.read_u64(tables.root)
            && error.is_the_dumps_fault()
        {
            return Err(error.into());
        }
        let mut ranges: Vec<PageRange> = Vec::new();
        let whole = tables.pages(self.target, 0..=u64::MAX, |page| {
            let Access { write, execute, user } = page.access;
            let continues = |last: &&mut PageRange| {
                last.start.0.wrapping_add(last.size) == page.address.0
                    && (last.writable, last.executable, last.user) == (write, execute, user)
            };
            match ranges.last_mut().filter(continues) {
                Some(last) => last.size += page.size,
                None => ranges.push(PageRange {
                    start: Hex(page.address.0),
                    size: page.size,
                    writable: write,
                    executable: execute,
                    user,
                }),
            }
            ranges.len() < MAX_RANGES
        });
        Ok(PageRanges { cr3: Hex(tables.root.0), ranges, truncated: !whole })
    }

    pub(super) fn translate(&self, text: &str, scope: Scope) -> Result<Translation, InspectError> {
        let address = VirtAddr(self.evaluate(text, scope, &mut self.names(scope)?.0)?);
        let tables = match address.0 >> 63 {
            0 => self.users_tables(scope)?,
            _ => self.tables(scope, true)?,
        };
        let (mut levels, mut access, mut page_size) = (Vec::new(), Access::ALL, None);
        let outcome = tables.walk(self.target, address, |step| {
            let shift = tables.mode.levels()[levels.len()].1;
            let is_page = tables.mode.leaf(step.entry, shift).is_some();
            let named = ENTRY_FLAGS.iter().chain(PAGE_FLAGS.iter().filter(|_| is_page));
            let named = named.chain((is_page && shift != 12).then_some(&(7, "PS")));
            // The processor ignores the other bits of an entry that is not present.
            let set = named.filter(|(bit, _)| step.entry & step.entry >> bit & 1 != 0);
            access = access.through(tables.mode, shift, step.entry);
            page_size = Some(1 << shift);
            levels.push(Level {
                level: step.level.to_owned(),
                index: step.index,
                address: Hex(step.address.0),
                entry: Hex(step.entry),
                flags: set.map(|(_, name)| (*name).to_owned()).collect(),
            });
        });
        let residence =
            self.linux.ok().and_then(|_| resident::locate(tables, self.target, address).ok());
        let (mut outcome, mut read) = (outcome, true);
        if let (Err(_), Some(Residence::At(place)), Some(last)) =
            (outcome, residence, levels.last_mut())
        {
            last.flags.push("PROTNONE".into());
            outcome = Ok(place);
            read = false;
            access = Access { write: false, execute: false, user: true };
        }
        let failure = outcome.err().map(|error| match (error, levels.last()) {
            (MemoryError::NotMapped(_), Some(last)) if residence == Some(Residence::Swapped) => {
                format!("the {} entry is not present: the page is swapped out", last.level)
            }
            (MemoryError::NotMapped(_), Some(last)) => {
                format!("the {} entry is not present", last.level)
            }
            (MemoryError::NotMapped(_), None) => "the address is not canonical".to_owned(),
            (error, _) => error.to_string(),
        });
        let letter = |allowed, letter| if allowed { letter } else { '-' };
        let permissions =
            [letter(read, 'r'), letter(access.write, 'w'), letter(access.execute, 'x')];
        let mapped = outcome.is_ok() && tables.mode != PagingMode::Off;
        Ok(Translation {
            address: Hex(address.0),
            cr3: Hex(tables.root.0),
            paging: paging_name(tables.mode),
            levels,
            physical: outcome.ok().map(|physical| Hex(physical.0)),
            page_size: page_size.filter(|_| mapped),
            permissions: mapped.then(|| permissions.iter().collect()),
            user: mapped.then_some(access.user),
            failure,
        })
    }

    pub(super) fn read(
        &self,
        text: &str,
        length: u64,
        disassemble: bool,
        skip_absent: bool,
        scope: Scope,
    ) -> Result<Bytes, InspectError> {
        if length > MAX_READ {
            return Err(InspectError::TooLong(length));
        }
        let (mut names, task_bits) = self.names(scope)?;
        let address = VirtAddr(self.evaluate(text, scope, &mut names)?);
        let kernel_half = address.0 >> 63 == 1;
        let tables = self.tables(scope, kernel_half)?;
        let mm = match scope {
            Scope::Pid(pid) if self.linux.is_ok() => self.with_space(pid)?.mm,
            _ => None,
        };
        let mut read = read_pages(&Pages::new(self, tables, mm), address, length, skip_absent)?;
        if disassemble {
            let vcpu_bits = self.vcpu_of(scope).map_or(64, |cpu| cpu.code_bits());
            let bits = if kernel_half { 64 } else { task_bits.unwrap_or(vcpu_bits) };
            let mut listing = Vec::new();
            for (start, code, _) in read.runs() {
                add_instructions(&mut listing, code, start, bits, &mut names);
            }
            read.instructions = Some(listing);
        }
        Ok(read)
    }
}

fn read_pages(
    pages: &Pages,
    address: VirtAddr,
    length: u64,
    skip_absent: bool,
) -> Result<Bytes, InspectError> {
    let mut bytes = vec![0; length as usize];
    let (mut absent, mut failure) = (Vec::<AbsentRange>::new(), None);
    let mut done = 0;
    while done < length {
        let at = address + done;
        let size = at.left_in_page().min(length - done);
        match pages.read(at, &mut bytes[done as usize..][..size as usize]) {
            Ok(()) => {}
            Err(why) if skip_absent => match absent.last_mut() {
                Some(last)
                    if last.start.0.wrapping_add(last.size) == at.0
                        && last.reason == why.reason() =>
                {
                    last.size += size;
                }
                _ => {
                    absent.push(AbsentRange { start: Hex(at.0), size, reason: why.reason().into() })
                }
            },
            Err(why) if done == 0 => return Err(InspectError::Absent(why.sentence(at))),
            Err(why) => {
                failure = Some(why.sentence(at));
                break;
            }
        }
        done += size;
    }
    bytes.truncate(done as usize);
    Ok(Bytes {
        address: Hex(address.0),
        bytes: HexBytes(bytes),
        failure,
        instructions: None,
        absent,
    })
}

fn add_instructions(
    listing: &mut Vec<Instruction>,
    code: &[u8],
    start: u64,
    bits: u8,
    names: &mut Names,
) {
    let mut decoder = Decoder::with_ip(bits.into(), code, start, DecoderOptions::NONE);
    let mut formatter = crate::x86::disassembly::formatter();
    while decoder.can_decode() && listing.len() < MAX_RANGES {
        let offset = decoder.position();
        let decoded = decoder.decode();
        if decoder.last_error() == DecoderError::NoMoreBytes {
            break;
        }
        let mut text = String::new();
        formatter.format(&decoded, &mut text);
        let target = match decoded.is_ip_rel_memory_operand() {
            true => decoded.ip_rel_memory_address(),
            false => decoded.near_branch_target(),
        };
        listing.push(Instruction {
            address: Hex(decoded.ip()),
            bytes: HexBytes(code[offset..decoder.position()].to_vec()),
            text,
            place: names.place(decoded.ip()),
            refers_to: (target != 0).then(|| names.place(target).symbol).flatten(),
        });
    }
}
