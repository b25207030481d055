//! The witness is the C compiler: its initialisers, and its own view of each member's type and place.

use super::{Inspector, Question, Scope, text};
use crate::guest::linux::FindError;
use crate::target::Target;
use crate::util::testing::{folder_with, shell};
use crate::x86::{CpuState, MemoryError, PhysAddr, PhysMemory};
use object::{Object, ObjectSegment};
use std::ops::Range;

const SOURCE: &str = r#"
    typedef struct { unsigned val; } kuid_t;
    enum state { ASLEEP = -1, AWAKE = 5 };
    int run(const char *format, ...) { return 0; }
    struct task {
        const volatile short nice; int low : 3, mid : 11; unsigned long high : 40;
        enum state state; kuid_t uid; char comm[8], full[2]; const char *const path;
        union { unsigned char bytes[2]; short both; }; kuid_t ids[2];
        int (*run)(const char *, ...); long (*rows)[3]; void (*hooks[1])(void); int many[300];
    } first = {
        -20, -2, 1000, 0xfffffffff1, ASLEEP, { 4000000000 }, "a\033b", "xy", "/sbin/init",
        { { 1, 255 } }, { { 7 }, { 8 } }, run
    };
    int main() {}
"#;

struct Program {
    file: Vec<u8>,
    memory: Vec<u8>,
    cpu: [CpuState; 1],
}

impl PhysMemory for Program {
    fn read(&self, address: PhysAddr, buffer: &mut [u8]) -> Result<(), MemoryError> {
        self.memory.read(address, buffer)
    }

    fn ram(&self) -> Vec<Range<u64>> {
        self.memory.ram()
    }
}

impl Target for Program {
    fn vcpus(&self) -> &[CpuState] {
        &self.cpu
    }
}

impl Program {
    fn build(source: &str) -> Self {
        let folder = folder_with([("p.c", source.to_owned())]);
        shell(folder.path(), "cc -w -g -no-pie p.c -o p");
        let file = std::fs::read(folder.path().join("p")).unwrap();
        let mut memory = Vec::new();
        for segment in object::File::parse(&file[..]).unwrap().segments() {
            memory.resize(segment.address() as usize, 0);
            memory.extend(segment.data().unwrap());
        }
        Self { file, memory, cpu: [CpuState::default()] }
    }

    fn inspector(&self) -> Inspector<'_> {
        Inspector { elf: Some(&self.file), ..Inspector::new(self, Err(&FindError::NoKernel)) }
    }

    /// Without the addresses that the linker chose.
    fn print(&self, expression: &str) -> String {
        let question = Question::Print { expression: expression.into() };
        let mut shown = Vec::new();
        text::write(&mut shown, &self.inspector().answer(&question, Scope::Machine).unwrap())
            .unwrap();
        let address = regex_lite::Regex::new("0x40[0-9a-f]{4} ").unwrap();
        address.replace_all(str::from_utf8(&shown).unwrap().trim_end(), "").into_owned()
    }
}

#[test]
fn values_are_shown_as_they_were_initialised() {
    let program = Program::build(SOURCE);
    let expected = r#"(struct task) { nice = -20 low = -2 mid = 1000 high = 1099511627761
        state = -1 <ASLEEP> uid = { val = 4000000000 } comm = "a\x1bb" full = "xy" path = "/sbin/init"
        { bytes = {1, 255} both = -255 } ids = { [0] = { val = 7 } [1] = { val = 8 } }
        run = <run> rows = 0x0 hooks = {0x0} many = {"#;
    let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let expected = format!("{}{}...}} }}", words(expected), "0, ".repeat(256));
    assert_eq!(words(&program.print("first")), expected);
    assert_eq!(program.print("first.low"), "(int) -2");
    assert_eq!(program.print("first.ids[1].val"), "(unsigned int) 8");
    assert_eq!(program.print("first.nice:x"), "0xffec");

    let without_types = Inspector { elf: None, ..program.inspector() };
    let refusal = without_types.type_layout("task").unwrap_err().to_string();
    assert!(refusal.contains("CONFIG_DEBUG_INFO_BTF=y"), "{refusal}");
}

#[test]
fn the_compiler_agrees_with_each_members_type_and_place() {
    let program = Program::build(SOURCE);
    let layout = program.inspector().type_layout("struct task").unwrap();
    let mut claims = vec![format!("sizeof first == {}", layout.size.unwrap())];
    let inner = layout.members.iter().flat_map(|member| &member.members);
    for member in layout.members.iter().chain(inner).filter(|member| member.bits.is_none()) {
        let Some(name) = &member.name else { continue };
        let of_type = &member.of_type;
        claims.push(format!("__builtin_offsetof(struct task, {name}) == {}", member.offset));
        claims.push(format!("sizeof first.{name} == {}", member.size.unwrap()));
        claims.push(format!(
            "__builtin_types_compatible_p(typeof(&first.{name}), typeof({of_type}) *)"
        ));
    }
    assert_eq!(claims.len(), 1 + 3 * 13);
    let claims: Vec<_> = claims.iter().map(|it| format!("_Static_assert({it}, \"\");\n")).collect();
    Program::build(&format!("{SOURCE}{}", claims.concat()));

    let mid = &layout.members[2];
    assert_eq!((mid.offset, mid.bit_offset, mid.bits), (2, Some(3), Some(11)));
    let states = program.inspector().type_layout("state").unwrap().enumerators;
    let states: Vec<_> = states.iter().map(|it| (it.name.as_str(), it.value)).collect();
    assert_eq!(states, [("ASLEEP", -1), ("AWAKE", 5)]);
}
