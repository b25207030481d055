//! Any type or function of a vmlinux file, for expressions.

use super::VmlinuxError;
use super::btf_types::BtfTypes;
use super::dwarf::{Elf, Slice, section, with_dwarf};
use crate::guest::types::{
    Declaration, MAX_NESTING, Member, Prototype, Type, TypeId, Types, underlying,
};
use crate::x86::GuestText;
use gimli::{AttributeValue, UnitOffset, constants as dw};
use object::Object;
use rustc_hash::FxHashMap;

type Entry<'a> = gimli::DebuggingInformationEntry<Slice<'a>>;

/// Stands for a type that is described in another unit, as after link-time optimisation.
const ELSEWHERE: TypeId = TypeId(u64::MAX);

/// Shows `ask` the types of an ELF vmlinux: its DWARF, or else its BTF section.
pub fn with_vmlinux_types<T>(
    file: &[u8],
    ask: impl FnOnce(&dyn Types) -> T,
) -> Result<T, VmlinuxError> {
    let elf = Elf::parse(file)?;
    if elf.section_by_name(".debug_info").is_none() {
        return Ok(ask(&BtfTypes::parse(&section(&elf, ".BTF")?, None)?));
    }
    with_dwarf(&elf, |dwarf| Ok(ask(&DwarfTypes::index(dwarf)?)))
}

/// A [`TypeId`] holds a unit's index in its upper half, and an entry's offset in the lower.
struct DwarfTypes<'a> {
    dwarf: &'a gimli::Dwarf<Slice<'a>>,
    units: Vec<gimli::Unit<Slice<'a>>>,
    records: FxHashMap<&'a [u8], TypeId>,
    /// With whether it surely has a symbol. The others may have been inlined everywhere.
    functions: FxHashMap<&'a [u8], (TypeId, bool)>,
}

fn id_of(unit: usize, offset: UnitOffset) -> TypeId {
    TypeId((unit as u64) << 32 | offset.0 as u64)
}

fn number(entry: &Entry, name: gimli::DwAt) -> Option<u64> {
    entry.attr(name)?.udata_value()
}

/// The type of `entry`, which is in the same unit as `near`.
fn type_of(entry: &Entry, near: TypeId) -> TypeId {
    match entry.attr_value(dw::DW_AT_type) {
        None => TypeId::VOID,
        Some(AttributeValue::UnitRef(offset)) => id_of((near.0 >> 32) as usize, offset),
        Some(_) => ELSEWHERE,
    }
}

impl<'a> DwarfTypes<'a> {
    fn index(dwarf: &'a gimli::Dwarf<Slice<'a>>) -> Result<Self, gimli::Error> {
        let mut units = Vec::new();
        let mut records = FxHashMap::default();
        let mut functions = FxHashMap::default();
        let mut headers = dwarf.units();
        while let Some(header) = headers.next()? {
            let unit = dwarf.unit(header)?;
            let mut tree = unit.entries_tree(None)?;
            let mut children = tree.root()?.children();
            while let Some(child) = children.next()? {
                let entry = child.entry();
                let is_record =
                    matches!(entry.tag(), dw::DW_TAG_structure_type | dw::DW_TAG_union_type);
                let is_wanted = is_record || entry.tag() == dw::DW_TAG_subprogram;
                if !is_wanted || entry.has_attr(dw::DW_AT_declaration) {
                    continue;
                }
                let Some(name) = entry.attr_value(dw::DW_AT_name) else { continue };
                let name = dwarf.attr_string(&unit, name)?.slice();
                let id = id_of(units.len(), entry.offset());
                if is_record {
                    records.entry(name).or_insert(id);
                    continue;
                }
                let signs = [dw::DW_AT_external, dw::DW_AT_low_pc, dw::DW_AT_ranges];
                let has_symbol = signs.into_iter().any(|sign| entry.has_attr(sign));
                let known = functions.entry(name).or_insert((id, has_symbol));
                if has_symbol && !known.1 {
                    *known = (id, true);
                }
            }
            units.push(unit);
        }
        Ok(Self { dwarf, units, records, functions })
    }

    fn place(&self, id: TypeId) -> Option<(&gimli::Unit<Slice<'a>>, UnitOffset)> {
        Some((self.units.get((id.0 >> 32) as usize)?, UnitOffset(id.0 as u32 as usize)))
    }

    fn entry(&self, id: TypeId) -> Option<Entry<'a>> {
        let (unit, offset) = self.place(id)?;
        unit.entry(offset).ok()
    }

    fn children(&self, id: TypeId, tag: gimli::DwTag) -> Option<Vec<Entry<'a>>> {
        let (unit, offset) = self.place(id)?;
        let mut tree = unit.entries_tree(Some(offset)).ok()?;
        let mut children = tree.root().ok()?.children();
        let mut found = Vec::new();
        while let Some(child) = children.next().ok()? {
            if child.entry().tag() == tag {
                found.push(child.entry().clone());
            }
        }
        Some(found)
    }

    /// The name of `entry`, which is in the same unit as `near`; empty if it has none.
    fn name(&self, entry: &Entry<'a>, near: TypeId) -> String {
        let name = entry.attr_value(dw::DW_AT_name).zip(self.place(near));
        let name = name.and_then(|(name, (unit, _))| self.dwarf.attr_string(unit, name).ok());
        name.map(|name| GuestText::from(name.slice()).to_string()).unwrap_or_default()
    }

    /// The first entry at the top of a unit that has this name and `is_wanted`.
    fn search(&self, name: &str, is_wanted: impl Fn(&Entry<'a>, TypeId) -> bool) -> Option<TypeId> {
        for (index, unit) in self.units.iter().enumerate() {
            let mut tree = unit.entries_tree(None).ok()?;
            let mut children = tree.root().ok()?.children();
            while let Some(child) = children.next().ok()? {
                let (entry, id) = (child.entry(), id_of(index, child.entry().offset()));
                let Some(found) = entry.attr_value(dw::DW_AT_name) else { continue };
                let found = self.dwarf.attr_string(unit, found).ok()?;
                if found.slice() == name.as_bytes() && is_wanted(entry, id) {
                    return Some(id);
                }
            }
        }
        None
    }

    fn declare(&self, id: TypeId) -> Option<Declaration> {
        let entry = self.entry(id)?;
        let (name, inner) = (self.name(&entry, id), type_of(&entry, id));
        Some(match entry.tag() {
            dw::DW_TAG_base_type => Declaration::Base(name),
            dw::DW_TAG_pointer_type => Declaration::Pointer(inner),
            dw::DW_TAG_array_type => match self.resolve(id)? {
                Type::Array { element, length } => Declaration::Array(element, length),
                _ => return None,
            },
            dw::DW_TAG_structure_type => Declaration::Tagged("struct", name),
            dw::DW_TAG_union_type => Declaration::Tagged("union", name),
            dw::DW_TAG_enumeration_type => Declaration::Tagged("enum", name),
            dw::DW_TAG_typedef => Declaration::Typedef(name, inner),
            dw::DW_TAG_const_type => Declaration::Qualified("const", inner),
            dw::DW_TAG_volatile_type => Declaration::Qualified("volatile", inner),
            dw::DW_TAG_restrict_type | dw::DW_TAG_atomic_type => Declaration::Qualified("", inner),
            dw::DW_TAG_subroutine_type => {
                let named = self.children(id, dw::DW_TAG_formal_parameter)?;
                let more = self.children(id, dw::DW_TAG_unspecified_parameters)?;
                let parameters = named.iter().chain(&more).map(|entry| type_of(entry, id));
                Declaration::Function(inner, parameters.collect())
            }
            _ => return None,
        })
    }

    fn resolve(&self, mut id: TypeId) -> Option<Type> {
        for _ in 0..MAX_NESTING {
            if id == TypeId::VOID {
                return Some(Type::Void);
            }
            let entry = self.entry(id)?;
            let (inner, size) = (type_of(&entry, id), number(&entry, dw::DW_AT_byte_size));
            id = match entry.tag() {
                dw::DW_TAG_base_type => {
                    let signed = match entry.attr_value(dw::DW_AT_encoding)? {
                        AttributeValue::Encoding(dw::DW_ATE_float) => return None,
                        AttributeValue::Encoding(encoding) => {
                            encoding == dw::DW_ATE_signed || encoding == dw::DW_ATE_signed_char
                        }
                        _ => return None,
                    };
                    return Some(Type::integer(size?, signed));
                }
                dw::DW_TAG_enumeration_type if inner == TypeId::VOID => {
                    return Some(Type::integer(size?, false));
                }
                dw::DW_TAG_pointer_type => return Some(Type::Pointer(inner)),
                dw::DW_TAG_array_type => {
                    let dimensions = self.children(id, dw::DW_TAG_subrange_type)?;
                    let [range] = &dimensions[..] else { return None };
                    let last = number(range, dw::DW_AT_upper_bound);
                    let length = number(range, dw::DW_AT_count).or(last.map(|n| n.wrapping_add(1)));
                    return Some(Type::Array { element: inner, length: length.unwrap_or(0) });
                }
                dw::DW_TAG_structure_type | dw::DW_TAG_union_type => match size {
                    Some(bytes) => return Some(Type::Record { id, bytes }),
                    None => self.record(&self.name(&entry, id))?,
                },
                dw::DW_TAG_enumeration_type
                | dw::DW_TAG_typedef
                | dw::DW_TAG_const_type
                | dw::DW_TAG_volatile_type
                | dw::DW_TAG_restrict_type
                | dw::DW_TAG_atomic_type => inner,
                _ => return None,
            };
        }
        None
    }
}

fn bit_offset(member: &Entry) -> Option<u64> {
    if let Some(offset) = number(member, dw::DW_AT_data_bit_offset) {
        return Some(offset);
    }
    // The members of a union have no location.
    let location = member.attr(dw::DW_AT_data_member_location);
    let start = location.map_or(Some(0), |location| location.udata_value())?.checked_mul(8)?;
    let Some(from_top) = member.attr(dw::DW_AT_bit_offset) else { return Some(start) };
    // Before DWARF 5, a bit field is counted from the top of its storage unit.
    let end = start.checked_add(number(member, dw::DW_AT_byte_size)?.checked_mul(8)?)?;
    end.checked_sub(from_top.udata_value()?)?.checked_sub(number(member, dw::DW_AT_bit_size)?)
}

impl Types for DwarfTypes<'_> {
    fn get(&self, id: TypeId) -> Type {
        self.resolve(id).unwrap_or(Type::Other)
    }

    fn members(&self, id: TypeId) -> Vec<Member> {
        let mut members = Vec::new();
        for entry in self.children(id, dw::DW_TAG_member).unwrap_or_default() {
            let Some(bit_offset) = bit_offset(&entry) else { continue };
            members.push(Member {
                name: self.name(&entry, id),
                id: type_of(&entry, id),
                bit_offset,
                bit_width: number(&entry, dw::DW_AT_bit_size).map(|bits| bits as u8),
            });
        }
        members
    }

    fn record(&self, name: &str) -> Option<TypeId> {
        self.records.get(name.as_bytes()).copied()
    }

    fn prototype(&self, function: &str) -> Option<Prototype> {
        let (id, _) = *self.functions.get(function.as_bytes())?;
        let mut parameters = Vec::new();
        for entry in self.children(id, dw::DW_TAG_formal_parameter)? {
            parameters.push((self.name(&entry, id), type_of(&entry, id)));
        }
        Some(Prototype { parameters, result: type_of(&self.entry(id)?, id) })
    }

    fn declaration(&self, id: TypeId) -> Declaration {
        match id {
            TypeId::VOID => Declaration::Base("void".into()),
            _ => self.declare(id).unwrap_or_else(|| Declaration::Base("?".into())),
        }
    }

    fn enumerators(&self, id: TypeId) -> Vec<(String, i64)> {
        let id = underlying(self, id);
        let mut enumerators = Vec::new();
        for entry in self.children(id, dw::DW_TAG_enumerator).unwrap_or_default() {
            let value = match entry.attr_value(dw::DW_AT_const_value) {
                Some(AttributeValue::Sdata(value)) => Some(value),
                other => other.and_then(|value| value.udata_value()).map(|value| value as i64),
            };
            enumerators.extend(value.map(|value| (self.name(&entry, id), value)));
        }
        enumerators
    }

    fn named(&self, name: &str) -> Option<TypeId> {
        let tags = [dw::DW_TAG_typedef, dw::DW_TAG_enumeration_type, dw::DW_TAG_base_type];
        self.search(name, |it, _| tags.contains(&it.tag()) && !it.has_attr(dw::DW_AT_declaration))
    }

    fn variable(&self, name: &str) -> Option<TypeId> {
        let is_variable = |entry: &Entry<'_>| entry.tag() == dw::DW_TAG_variable;
        // A declaration can leave out the length of an array.
        let is_whole = |entry: &Entry<'_>, id| {
            is_variable(entry)
                && !matches!(self.get(type_of(entry, id)), Type::Array { length: 0, .. })
        };
        let id =
            self.search(name, is_whole).or_else(|| self.search(name, |it, _| is_variable(it)))?;
        Some(type_of(&self.entry(id)?, id))
    }
}
