//! Any type or function of a kernel's BTF, for expressions. A module's BTF goes on from the kernel's:
//! its ids and the offsets of its names start where the kernel's end.

use super::btf::{self, Btf, BtfError};
use super::image::Image;
use super::kernel::read_btf;
use super::space::{c_string, u32_at, u64_at};
use super::{Kernel, Module};
use crate::guest::types::{
    Declaration, MAX_NESTING, Member, Prototype, Type, TypeId, Types, underlying,
};
use crate::x86::{GuestText, PhysMemory};
use std::hash::BuildHasher;
use std::sync::Arc;

const HEADER: usize = 12;
const INT: u32 = 1;
const POINTER: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const FORWARD: u32 = 7;
const TYPEDEF: u32 = 8;
const VOLATILE: u32 = 9;
const CONST: u32 = 10;
const FUNCTION: u32 = 12;
const PROTOTYPE: u32 = 13;
const VARIABLE: u32 = 14;
const FLOAT: u32 = 16;
const ENUM64: u32 = 19;
const INT_SIGNED: u32 = 1 << 24;
const MAX_NAME: usize = 128;
/// The largest structures have some 400 members.
const MAX_ITEMS: usize = 2048;
const MAX_MODULES: usize = 16_384;

pub struct BtfTypes {
    base: Option<Arc<Self>>,
    types: Vec<u8>,
    strings: Vec<u8>,
    starts: Vec<u32>,
    /// The hash of each structure's, union's and function's name, with its id. Sorted.
    named: Vec<(u64, u32)>,
}

/// The description of one type.
#[derive(Clone, Copy)]
struct Record<'a> {
    name: u32,
    kind: u32,
    flag: bool,
    count: usize,
    size_or_type: u32,
    /// What follows the header, up to the end of the section.
    rest: &'a [u8],
}

fn hash(name: &[u8]) -> u64 {
    rustc_hash::FxBuildHasher.hash_one(name)
}

impl BtfTypes {
    pub fn parse(blob: &[u8], base: Option<Arc<Self>>) -> Result<Self, BtfError> {
        let (types, strings, starts) = Btf::parse(blob)?.into_sections();
        let mut all =
            Self { base, types: types.into(), strings: strings.into(), starts, named: Vec::new() };
        let mut named = Vec::new();
        for id in (all.first_id()..).take(all.starts.len()) {
            let is_wanted = |record: &Record| matches!(record.kind, STRUCT | UNION | FUNCTION);
            if let Some(record) = all.describe(id).filter(is_wanted) {
                named.push((hash(all.string(record.name)), id));
            }
        }
        named.sort_unstable();
        all.named = named;
        Ok(all)
    }

    fn first_id(&self) -> u32 {
        self.base.as_ref().map_or(1, |base| 1 + base.starts.len() as u32)
    }

    fn describe(&self, id: u32) -> Option<Record<'_>> {
        let Some(index) = id.checked_sub(self.first_id()) else {
            return self.base.as_ref()?.describe(id);
        };
        let bytes = self.types.get(*self.starts.get(index as usize)? as usize..)?;
        let info = u32_at(bytes, 4)?;
        Some(Record {
            name: u32_at(bytes, 0)?,
            kind: info >> 24 & 0x7f,
            flag: info >> 31 == 1,
            count: (info as usize & 0xff_ffff).min(MAX_ITEMS),
            size_or_type: u32_at(bytes, 8)?,
            rest: bytes.get(HEADER..)?,
        })
    }

    fn string(&self, offset: u32) -> &[u8] {
        let rest = match &self.base {
            Some(base) if (offset as usize) < base.strings.len() => return base.string(offset),
            Some(base) => self.strings.get(offset as usize - base.strings.len()..),
            None => self.strings.get(offset as usize..),
        };
        let rest = rest.unwrap_or_default();
        c_string(&rest[..rest.len().min(MAX_NAME)])
    }

    fn name(&self, offset: u32) -> String {
        GuestText::from(self.string(offset)).to_string()
    }

    /// The first type of one of `kinds` with this name, leaving out those of the base.
    fn find(&self, name: &[u8], kinds: &[u32]) -> Option<u32> {
        let wanted = hash(name);
        let from = self.named.partition_point(|entry| entry.0 < wanted);
        let same = self.named[from..].iter().take(MAX_ITEMS).take_while(|entry| entry.0 == wanted);
        let is_it =
            |record: Record| kinds.contains(&record.kind) && self.string(record.name) == name;
        same.map(|entry| entry.1).find(|&id| self.describe(id).is_some_and(is_it))
    }

    fn find_record(&self, name: &[u8]) -> Option<u32> {
        self.find(name, &[STRUCT, UNION]).or_else(|| self.base.as_ref()?.find_record(name))
    }

    /// Goes through all types, since what is not in the index is seldom asked for.
    fn search(&self, name: &str, kinds: &[u32]) -> Option<u32> {
        let is_it =
            |it: Record| kinds.contains(&it.kind) && self.string(it.name) == name.as_bytes();
        let mut all = 1..self.first_id() + self.starts.len() as u32;
        all.find(|&id| self.describe(id).is_some_and(is_it))
    }

    fn declare(&self, id: u32) -> Option<Declaration> {
        let record = self.describe(id)?;
        let (name, inner) = (self.name(record.name), TypeId(record.size_or_type.into()));
        let id_at = |bytes, at| u32_at(bytes, at).map(|id| TypeId(id.into()));
        Some(match record.kind {
            INT | FLOAT => Declaration::Base(name),
            POINTER => Declaration::Pointer(inner),
            ARRAY => Declaration::Array(id_at(record.rest, 0)?, u32_at(record.rest, 8)?.into()),
            FORWARD if record.flag => Declaration::Tagged("union", name),
            STRUCT | FORWARD => Declaration::Tagged("struct", name),
            UNION => Declaration::Tagged("union", name),
            ENUM | ENUM64 => Declaration::Tagged("enum", name),
            TYPEDEF => Declaration::Typedef(name, inner),
            VOLATILE => Declaration::Qualified("volatile", inner),
            CONST => Declaration::Qualified("const", inner),
            PROTOTYPE => {
                let parameters = record.rest.chunks(8).take(record.count);
                Declaration::Function(inner, parameters.filter_map(|it| id_at(it, 4)).collect())
            }
            kind if btf::ALIASES.contains(&kind) => Declaration::Qualified("", inner),
            _ => return None,
        })
    }

    fn resolve(&self, mut id: u32) -> Option<Type> {
        for _ in 0..MAX_NESTING {
            if id == 0 {
                return Some(Type::Void);
            }
            let record = self.describe(id)?;
            let size = u64::from(record.size_or_type);
            id = match record.kind {
                INT => return Some(Type::integer(size, u32_at(record.rest, 0)? & INT_SIGNED != 0)),
                ENUM | ENUM64 => return Some(Type::integer(size, record.flag)),
                POINTER => return Some(Type::Pointer(TypeId(size))),
                ARRAY => {
                    let element = TypeId(u32_at(record.rest, 0)?.into());
                    return Some(Type::Array { element, length: u32_at(record.rest, 8)?.into() });
                }
                STRUCT | UNION => return Some(Type::Record { id: TypeId(id.into()), bytes: size }),
                FORWARD => self.find_record(self.string(record.name))?,
                kind if btf::ALIASES.contains(&kind) => record.size_or_type,
                _ => return None,
            };
        }
        None
    }
}

impl Types for BtfTypes {
    fn get(&self, id: TypeId) -> Type {
        self.resolve(id.0 as u32).unwrap_or(Type::Other)
    }

    fn members(&self, id: TypeId) -> Vec<Member> {
        let Some(record) = self.describe(id.0 as u32) else { return Vec::new() };
        let member = |bytes: &[u8]| {
            let place = u32_at(bytes, 8)?;
            // With the kind flag, the top byte of an offset is a bit field's width.
            let (width, offset) =
                if record.flag { (place >> 24, place & 0xff_ffff) } else { (0, place) };
            Some(Member {
                name: self.name(u32_at(bytes, 0)?),
                id: TypeId(u32_at(bytes, 4)?.into()),
                bit_offset: offset.into(),
                bit_width: (width > 0).then_some(width as u8),
            })
        };
        record.rest.chunks(12).take(record.count).filter_map(member).collect()
    }

    fn record(&self, name: &str) -> Option<TypeId> {
        Some(TypeId(self.find_record(name.as_bytes())?.into()))
    }

    fn prototype(&self, function: &str) -> Option<Prototype> {
        let function = self.describe(self.find(function.as_bytes(), &[FUNCTION])?)?;
        let record = self.describe(function.size_or_type).filter(|it| it.kind == PROTOTYPE)?;
        let mut parameters = Vec::new();
        for bytes in record.rest.chunks(8).take(record.count) {
            // A last one without a type stands for `...`.
            if let id @ 1.. = u32_at(bytes, 4)? {
                parameters.push((self.name(u32_at(bytes, 0)?), TypeId(id.into())));
            }
        }
        Some(Prototype { parameters, result: TypeId(record.size_or_type.into()) })
    }

    fn declaration(&self, id: TypeId) -> Declaration {
        let name = if id == TypeId::VOID { "void" } else { "?" };
        self.declare(id.0 as u32).unwrap_or_else(|| Declaration::Base(name.into()))
    }

    fn enumerators(&self, id: TypeId) -> Vec<(String, i64)> {
        let record = self.describe(underlying(self, id).0 as u32);
        let Some(record) = record.filter(|it| matches!(it.kind, ENUM | ENUM64)) else {
            return Vec::new();
        };
        let enumerator = |bytes: &[u8]| {
            let value = match (record.kind, record.flag) {
                (ENUM64, _) => u64_at(bytes, 4)? as i64,
                (_, true) => (u32_at(bytes, 4)? as i32).into(),
                (_, false) => u32_at(bytes, 4)?.into(),
            };
            Some((self.name(u32_at(bytes, 0)?), value))
        };
        let size = if record.kind == ENUM64 { 12 } else { 8 };
        record.rest.chunks(size).take(record.count).filter_map(enumerator).collect()
    }

    fn named(&self, name: &str) -> Option<TypeId> {
        let id = self.search(name, &[TYPEDEF, ENUM, ENUM64, INT]).filter(|_| !name.is_empty())?;
        Some(TypeId(id.into()))
    }

    fn variable(&self, name: &str) -> Option<TypeId> {
        Some(TypeId(self.describe(self.search(name, &[VARIABLE])?)?.size_or_type.into()))
    }
}

impl Kernel {
    /// All the types that the kernel carries in its memory.
    pub fn types(&self, memory: &dyn PhysMemory) -> Result<BtfTypes, BtfError> {
        let place = self.tables.translate(memory, self.init_task).map_err(BtfError::Unreadable)?;
        let image = Image { memory, slide: self.init_task.0.wrapping_sub(place.0) };
        BtfTypes::parse(&read_btf(&image, &self.symbols)?, None)
    }

    /// The types of `module`, which the kernel keeps from Linux 5.11 on. `base` are the kernel's own.
    pub fn module_types(
        &self,
        memory: &dyn PhysMemory,
        module: &Module,
        base: Arc<BtfTypes>,
    ) -> Option<BtfTypes> {
        let (layout, space) = (self.layout.as_ref()?, self.space(memory));
        let (owner, description) = (layout.btf_module_owner?, layout.btf_module_types?);
        let mut found = None;
        let head = self.symbols.address("btf_modules")?;
        let visit = |entry| {
            if space.pointer(entry + owner)? == module.address {
                found = Some(space.pointer(entry + description)?);
            }
            Ok(())
        };
        space
            .each_in_list("module types", head, layout.btf_module_list?, MAX_MODULES, visit)
            .ok()?;
        let start = space.pointer(found? + layout.btf_data?).ok()?;
        let size = u64::from(space.u32(found? + layout.btf_size?).ok()?).min(btf::MAX_BYTES);
        BtfTypes::parse(&space.bytes(start, size as usize).ok()?, Some(base)).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::testing::Random;

    /// `int f(struct s *p)`, with `struct s { int a : 3; struct s *next; }`.
    fn blob() -> Vec<u8> {
        #[rustfmt::skip]
        let types: [u32; 24] = [
            0, INT << 24, 4, INT_SIGNED | 32,
            1, 1 << 31 | STRUCT << 24 | 2, 16, 3, 1, 3 << 24, 5, 3, 64,
            0, POINTER << 24, 2,
            0, PROTOTYPE << 24 | 1, 1, 10, 3,
            12, FUNCTION << 24, 4,
        ];
        let strings = b"\0s\0a\0next\0p\0f\0";
        let header = [0x1_eb9f, 24, 0, 96, 96, strings.len() as u32];
        let words = header.into_iter().chain(types).flat_map(u32::to_le_bytes);
        words.chain(*strings).collect()
    }

    #[test]
    fn damaged_types_never_panic_or_hang() {
        let whole = BtfTypes::parse(&blob(), None).unwrap();
        let members = whole.members(whole.record("s").unwrap());
        assert_eq!((members[0].bit_width, members[1].bit_offset), (Some(3), 64));
        assert_eq!(whole.prototype("f").unwrap().parameters, [("p".to_owned(), TypeId(3))]);
        let base = Arc::new(whole);
        let mut random = Random(7);
        for round in 0..2000 {
            let mut bytes = blob();
            random.damage_with_extremes(&mut bytes, 3);
            let base = (round % 2 == 0).then(|| base.clone());
            let Ok(types) = BtfTypes::parse(&bytes, base) else { continue };
            types.prototype("f");
            for id in 0..12 {
                types.get(TypeId(id));
                types.members(TypeId(id));
                types.enumerators(TypeId(id));
                crate::guest::spelling::spell(&types, TypeId(id), "name");
            }
        }
    }
}
