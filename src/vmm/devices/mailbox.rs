//! The mailbox, through which the guest's init relays a program's input, output and status on
//! any kernel, with no driver. A call is `in eax, dx` with the operation in RDI, a buffer of the
//! caller's in RSI and its length in RCX.

use super::handover::Handover;
use super::streams::{Stream, Streams};
use crate::vmm::exit::{Exit, Halt};
use crate::vmm::memory::Memory;
use crate::x86::{CpuState, Reg, VirtAddr};

const WRITE_STDOUT: u64 = 1;
const WRITE_STDERR: u64 = 2;
const READ_STDIN: u64 = 3;
const PROGRAM_ENDED: u64 = 4;
const WRITE_FILES: u64 = 5;
/// Its length is 1 if init has result files to send, or disk writes to save, before it is stopped.
const READ_REQUESTS: u64 = 6;
/// These three are for a warm start.
const READY: u64 = 7;
const READ_DATE_AND_SEED: u64 = 8;
const READ_FILES: u64 = 9;

const MAX_LENGTH: u64 = 65536;
/// The result when there is no input yet, or the call makes no sense.
const NOTHING: u32 = u32::MAX;

pub fn call(
    cpu: &CpuState,
    memory: &Memory,
    streams: &Streams,
    handover: &Handover,
) -> (u32, Exit) {
    let [operation, buffer, length] =
        [Reg::Rdi, Reg::Rsi, Reg::Rcx].map(|reg| cpu.general[reg as usize]);
    let (buffer, limit) = (VirtAddr(buffer), length.min(MAX_LENGTH) as usize);
    let write = |stream| {
        let mut bytes = vec![0; limit];
        let count = cpu.page_table().read_some(memory, buffer, &mut bytes);
        streams.push_output(stream, &bytes[..count]);
        count as u32
    };
    let deliver =
        |bytes: &[u8]| copy_to_guest(cpu, memory, buffer, &bytes[..bytes.len().min(limit)]);
    let result = match operation {
        WRITE_STDOUT => write(Stream::Stdout),
        WRITE_STDERR => write(Stream::Stderr),
        WRITE_FILES => write(Stream::Files),
        READ_STDIN => read(cpu, memory, streams, buffer, limit),
        READ_REQUESTS => streams.requests.read(length == 1),
        PROGRAM_ENDED => return (0, Exit::Halt(Halt::Status(length as u8))),
        READY => {
            handover.set_ready();
            0
        }
        READ_DATE_AND_SEED => deliver(&handover.date_and_seed()) as u32,
        READ_FILES => handover.fetch_files(deliver) as u32,
        _ => NOTHING,
    };
    (result, Exit::Device)
}

/// Returns how many bytes were copied before the first page that is not there.
fn copy_to_guest(cpu: &CpuState, memory: &Memory, buffer: VirtAddr, bytes: &[u8]) -> usize {
    let mut done = 0;
    while done < bytes.len() {
        let at = buffer + done as u64;
        let end = bytes.len().min(done + at.left_in_page() as usize);
        let Ok(address) = cpu.page_table().translate(memory, at) else { break };
        if memory.write(address, &bytes[done..end]).is_err() {
            break;
        }
        done = end;
    }
    done
}

/// Page by page, so that no input is taken that the buffer cannot hold.
fn read(cpu: &CpuState, memory: &Memory, streams: &Streams, buffer: VirtAddr, limit: usize) -> u32 {
    let mut done = 0;
    while done < limit {
        let at = buffer + done as u64;
        let Ok(address) = cpu.page_table().translate(memory, at) else { break };
        match streams.take_input((limit - done).min(at.left_in_page() as usize)) {
            None => return done as u32,
            Some(bytes) if bytes.is_empty() || memory.write(address, &bytes).is_err() => break,
            Some(bytes) => done += bytes.len(),
        }
    }
    if done == 0 { NOTHING } else { done as u32 }
}
