//! The answers of `inspect`. Each serialises to what its `--json` prints, and reads back from it.

use super::process::{Credentials, Environment, OpenFiles, PerProcess, SavedThread, Sockets};
use crate::x86::GuestText;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use std::{collections::BTreeMap, fmt};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Check(Checks),
    Printed(Printed),
    TypeLayout(TypeLayout),
    Registers { vcpus: Vec<Vcpu>, threads: Vec<SavedThread> },
    Processes(Processes),
    Environments(PerProcess<Environment>),
    Files(PerProcess<OpenFiles>),
    Sockets(Sockets),
    Credentials(PerProcess<Credentials>),
    Modules { modules: Vec<LoadedModule> },
    Log { messages: Vec<Message> },
    Backtraces { threads: Vec<Backtrace> },
    Mappings { mappings: Vec<MappedRange> },
    PageRanges(PageRanges),
    Translation(Translation),
    Bytes(Bytes),
    Functions(Functions),
}

impl Answer {
    /// The object inside, without the name of its variant, and with the time that a guest `paused`.
    pub fn to_json(&self, paused: Option<std::time::Duration>) -> String {
        let tagged = serde_json::to_string(self).expect("every key is a string");
        // It has the form `{"variant":{...}}`.
        let (_, inner) = tagged.split_once(':').expect("the variant's name comes first");
        let paused = paused.map_or("null".to_owned(), |time| time.as_nanos().to_string());
        let mut json = String::with_capacity(tagged.len());
        // JSON allows DEL and the C1 controls in strings, but a terminal would obey them.
        for c in inner[..inner.len() - 2].chars() {
            match c.is_control() {
                true => json.push_str(&format!("\\u{:04x}", c as u32)),
                false => json.push(c),
            }
        }
        json + &format!(r#","paused_ns":{paused}}}"#)
    }
}

/// An address or a register's value: a hex string in JSON.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hex(pub u64);

impl fmt::Display for Hex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:#x}", self.0))
    }
}

impl Serialize for Hex {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Hex {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        u64::from_str_radix(text.trim_start_matches("0x"), 16).map(Self).map_err(D::Error::custom)
    }
}

/// Text from the guest: exact in JSON, and safe on a terminal through `Display`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Text(String);

impl Text {
    pub fn lines(&self) -> impl Iterator<Item = GuestText> {
        self.0.split('\n').map(GuestText::from)
    }
}

impl From<&GuestText> for Text {
    fn from(text: &GuestText) -> Self {
        Self(text.to_unicode().into_owned())
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        GuestText::from(&self.0).fmt(f)
    }
}

/// Bytes: a string of hex digits in JSON.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HexBytes(pub Vec<u8>);

impl Serialize for HexBytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&crate::util::hex(&self.0))
    }
}

impl<'de> Deserialize<'de> for HexBytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let byte = |pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
        let bytes = text.as_bytes().chunks(2).map(byte).collect::<Option<_>>();
        bytes.map(Self).ok_or_else(|| D::Error::custom("not hex digits"))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vcpu {
    pub vcpu: usize,
    pub regs: BTreeMap<String, Option<Hex>>,
    /// The names of the bits that are set in CR0, CR3, CR4, EFER and RFLAGS.
    pub flags: BTreeMap<String, Vec<String>>,
    pub paging: String,
    pub mode: String,
    pub bits: u8,
    pub symbol: Option<Text>,
    /// The root, without PCID and with a PTI pair folded into one.
    pub cr3: Option<Hex>,
    pub pcid: Option<u16>,
    /// Whether the register holds the user half of a PTI pair.
    pub pti_user_root: bool,
    /// The process that owns the root. A kernel thread runs on a borrowed one.
    pub owner: Option<Attribution>,
    pub task: Option<Attribution>,
}

/// A thread or a process.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attribution {
    pub pid: u32,
    pub tid: u32,
    pub name: Text,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Processes {
    pub processes: Vec<Process>,
    /// What the task list was compared with.
    pub checked: Vec<String>,
    /// Address spaces in use that belong to no process that was found.
    pub unowned_cr3: Vec<Hex>,
    pub warnings: Vec<String>,
    /// When the guest booted, by its own clock.
    pub boot_unix_ns: Option<i64>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub ppid: Option<u32>,
    pub name: Text,
    pub cr3: Option<Hex>,
    pub state: Option<char>,
    pub threads: u32,
    pub kernel: bool,
    pub bits: Option<u8>,
    pub container_pid: Option<u32>,
    /// The vCPUs that run it now.
    pub vcpus: Vec<usize>,
    /// Whether the task list lacks it.
    pub hidden: bool,
    /// Where a hidden process was found.
    pub found_in: Option<String>,
    pub argv: Option<Vec<Text>>,
    pub exe: Option<Text>,
    pub uid: Option<u32>,
    pub euid: Option<u32>,
    /// Since the boot.
    pub start_ns: Option<u64>,
    pub rss_bytes: Option<u64>,
    /// How many of its ancestors a tree shows above it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub depth: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadedModule {
    pub name: Text,
    pub text_start: Hex,
    pub text_end: Hex,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checks {
    pub checks: Vec<Check>,
    pub findings: Vec<Finding>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    pub check: String,
    pub status: CheckStatus,
    /// What was covered, or why it could not be.
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckStatus {
    Passed,
    Failed,
    NotChecked,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub text: String,
    pub vcpu: Option<usize>,
    pub address: Option<Hex>,
    /// Of a gate or of a system call.
    pub index: Option<usize>,
    pub pid: Option<u32>,
    /// Of a process or a module.
    pub name: Option<Text>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Printed {
    pub expression: String,
    #[serde(flatten)]
    pub value: TypedValue,
}

/// The names of types, members and symbols are safe to print.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TypedValue {
    /// That of a member.
    pub name: Option<String>,
    #[serde(rename = "type")]
    pub of_type: Option<String>,
    pub address: Option<Hex>,
    /// A number for an integer, and a hex string for a pointer or a word without a type.
    pub value: serde_json::Value,
    /// What a pointer points to, or the name of an enumerator.
    pub symbol: Option<String>,
    pub string: Option<Text>,
    pub members: Option<Vec<TypedValue>>,
    pub elements: Option<Vec<TypedValue>>,
    /// Whether there is more than is shown.
    pub cut: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TypeLayout {
    pub name: String,
    /// What a typedef stands for.
    pub same_as: Option<String>,
    pub size: Option<u64>,
    pub members: Vec<MemberLayout>,
    pub enumerators: Vec<Enumerator>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberLayout {
    pub name: Option<String>,
    #[serde(rename = "type")]
    pub of_type: String,
    pub declaration: String,
    pub offset: u64,
    pub size: Option<u64>,
    /// Where a bit field starts in the byte at `offset`, and its width.
    pub bit_offset: Option<u8>,
    pub bits: Option<u8>,
    /// Those of a structure or union that has no name.
    pub members: Vec<MemberLayout>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enumerator {
    pub name: String,
    pub value: i64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Functions {
    /// Those that can be probed.
    pub symbols: Vec<FunctionSymbol>,
    pub refused: Vec<FunctionSymbol>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FunctionSymbol {
    pub name: Text,
    pub address: Hex,
    pub size: u64,
    pub module: Option<Text>,
    /// Why it cannot be probed.
    pub reason: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// On the guest's own clock.
    pub time_ns: u64,
    pub level: u8,
    pub text: Text,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backtrace {
    pub task: Option<Attribution>,
    pub vcpu: Option<usize>,
    /// Innermost first.
    pub stack: Vec<StackFrame>,
    /// Whether the chain ended before its outermost frame.
    pub cut: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StackFrame {
    pub ip: Hex,
    pub user: bool,
    #[serde(flatten)]
    pub place: Place,
}

/// What an address belongs to.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub symbol: Option<Text>,
    /// From the start of the symbol, or without one from the start of the file.
    pub offset: Option<u64>,
    /// A module's name or a file's path.
    pub object: Option<Text>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MappedRange {
    pub start: Hex,
    pub end: Hex,
    pub permissions: String,
    pub offset: Hex,
    pub device: String,
    pub inode: u64,
    pub path: Option<Text>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageRanges {
    pub cr3: Hex,
    pub ranges: Vec<PageRange>,
    /// Whether the tables map more than was listed.
    pub truncated: bool,
}

/// Neighbouring pages with the same permissions.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageRange {
    pub start: Hex,
    pub size: u64,
    pub writable: bool,
    pub executable: bool,
    pub user: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Translation {
    pub address: Hex,
    pub cr3: Hex,
    pub paging: String,
    pub levels: Vec<Level>,
    pub physical: Option<Hex>,
    pub page_size: Option<u64>,
    /// What all the levels together allow, as `rwx`.
    pub permissions: Option<String>,
    pub user: Option<bool>,
    /// Why there is no physical address.
    pub failure: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Level {
    pub level: String,
    pub index: u64,
    /// Where the entry lies.
    pub address: Hex,
    pub entry: Hex,
    pub flags: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bytes {
    pub address: Hex,
    pub bytes: HexBytes,
    /// Why there are fewer bytes than were asked for.
    pub failure: Option<String>,
    pub instructions: Option<Vec<Instruction>>,
    /// The ranges that were skipped, which `bytes` has as zeros.
    pub absent: Vec<AbsentRange>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AbsentRange {
    pub start: Hex,
    pub size: u64,
    pub reason: String,
}

impl Bytes {
    /// Each run of bytes that were read, with its address and the absent range that follows it.
    pub fn runs(&self) -> Vec<(u64, &[u8], Option<&AbsentRange>)> {
        let (mut runs, mut done) = (Vec::new(), 0);
        for gap in self.absent.iter().map(Some).chain([None]) {
            let end = gap.map(|gap| gap.start.0.wrapping_sub(self.address.0) as usize);
            let bytes =
                self.bytes.0.get(done..end.unwrap_or(self.bytes.0.len())).unwrap_or_default();
            runs.push((self.address.0.wrapping_add(done as u64), bytes, gap));
            done += bytes.len() + gap.map_or(0, |gap| gap.size as usize);
        }
        runs
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instruction {
    pub address: Hex,
    pub bytes: HexBytes,
    pub text: String,
    #[serde(flatten)]
    pub place: Place,
    /// The symbol that a branch or a RIP-relative operand refers to.
    pub refers_to: Option<Text>,
}
