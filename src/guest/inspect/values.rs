//! Reads a value of any C type from the guest, with its members and elements.

use super::names::Names;
use super::{Hex, TypedValue};
use crate::guest::expression::{Format, Located};
use crate::guest::spelling::{spell, spell_bare};
use crate::guest::types::{MAX_NESTING, Member, Type, TypeId, Types, size_of_type};
use crate::x86::{GuestText, MemoryError, PageTable, PhysMemory, VirtAddr};
use serde_json::{Value, json};

const MAX_VALUES: usize = 1 << 16;
/// This many characters of a string, or names in an enumeration, count as one more value.
const ITEMS_PER_VALUE: usize = 64;
const MAX_ELEMENTS: u64 = 256;
const MAX_STRING: u64 = 4096;
/// Of the string behind a pointer that is a member.
const MAX_INNER_STRING: u64 = 256;

pub(super) struct Reader<'a> {
    memory: &'a dyn PhysMemory,
    tables: PageTable,
    types: Option<&'a dyn Types>,
    names: Names<'a>,
    values_left: usize,
}

/// A value's type, and where it is.
#[derive(Clone, Copy)]
struct Object {
    of_type: Type,
    declared: Option<TypeId>,
    address: VirtAddr,
    depth: u32,
}

/// The lowest `width` bits of `word`.
fn extended(word: u64, width: u32, signed: bool) -> u64 {
    let unused = 64 - width.clamp(1, 64);
    if signed { ((word << unused) as i64 >> unused) as u64 } else { word << unused >> unused }
}

impl<'a> Reader<'a> {
    pub fn new(
        memory: &'a dyn PhysMemory,
        tables: PageTable,
        types: Option<&'a dyn Types>,
        names: Names<'a>,
    ) -> Self {
        Self { memory, tables, types, names, values_left: MAX_VALUES }
    }

    /// `word` is what `located` has evaluated to.
    pub fn read(&mut self, located: &Located, word: u64) -> Result<TypedValue, MemoryError> {
        let object = Object {
            of_type: located.of_type,
            declared: located.declared,
            address: VirtAddr(word),
            depth: 0,
        };
        let mut value = self.empty(object);
        match located.format {
            None if located.in_memory => return self.object(object),
            None => self.fill_scalar(&mut value, object, word),
            Some(Format::Signed(_)) => value.value = json!(word as i64),
            Some(Format::Unsigned(_)) => value.value = json!(word),
            Some(Format::Hex(_)) => value.value = json!(Hex(word)),
            Some(Format::String) => {
                self.fill_string(&mut value, object.address, located.string_limit())?;
            }
        }
        Ok(value)
    }

    fn get(&self, id: TypeId) -> Type {
        self.types.map_or(Type::Other, |types| types.get(id))
    }

    fn empty(&self, object: Object) -> TypedValue {
        let of_type = self.types.and_then(|types| match object.declared {
            Some(id) => Some(spell(types, id, "")),
            None => spell_bare(types, object.of_type),
        });
        TypedValue { of_type, ..TypedValue::default() }
    }

    fn load(&self, address: VirtAddr, length: u64) -> Result<u128, MemoryError> {
        let mut bytes = [0; 16];
        self.tables.read(self.memory, address, &mut bytes[..length.min(16) as usize])?;
        Ok(u128::from_le_bytes(bytes))
    }

    fn object(&mut self, object: Object) -> Result<TypedValue, MemoryError> {
        self.values_left = self.values_left.saturating_sub(1);
        let mut value = TypedValue { address: Some(Hex(object.address.0)), ..self.empty(object) };
        match object.of_type {
            Type::Integer { bytes, signed } => {
                let word = self.load(object.address, bytes.into())? as u64;
                self.fill_scalar(&mut value, object, extended(word, 8 * u32::from(bytes), signed));
            }
            Type::Pointer(_) | Type::Word => {
                self.fill_scalar(&mut value, object, self.load(object.address, 8)? as u64);
            }
            Type::Array { element, length } if self.is_character(element) => {
                // A flexible array has no length.
                let limit = if length == 0 && object.depth == 0 { MAX_STRING } else { length };
                self.fill_string(&mut value, object.address, limit.min(MAX_STRING))?;
                value.cut &= limit != length.min(MAX_STRING) || length > MAX_STRING;
            }
            _ if object.depth >= MAX_NESTING => value.cut = true,
            Type::Array { element, length } => {
                self.fill_array(&mut value, object, element, length)?
            }
            Type::Record { id, .. } => self.fill_record(&mut value, object, id)?,
            Type::Void | Type::Other => {}
        }
        Ok(value)
    }

    /// An array of `u8` or `unsigned char` holds numbers.
    fn is_character(&self, id: TypeId) -> bool {
        let is_byte = self.get(id).bytes() == Some(1);
        let name = self.types.filter(|_| is_byte).map(|types| spell(types, id, ""));
        name.is_some_and(|name| ["char", "const char", "const unsigned char"].contains(&&*name))
    }

    fn fill_string(
        &mut self,
        value: &mut TypedValue,
        address: VirtAddr,
        limit: u64,
    ) -> Result<(), MemoryError> {
        let bytes = self.tables.read_string(self.memory, address, limit as usize)?;
        self.values_left = self.values_left.saturating_sub(bytes.len() / ITEMS_PER_VALUE);
        value.cut = bytes.len() as u64 == limit;
        value.string = Some((&GuestText::from(&bytes)).into());
        Ok(())
    }

    fn fill_scalar(&mut self, value: &mut TypedValue, object: Object, word: u64) {
        let Type::Integer { signed, bytes } = object.of_type else {
            return self.fill_pointer(value, object, word);
        };
        value.value = if signed { json!(word as i64) } else { json!(word) };
        if let Some((types, id)) = self.types.zip(object.declared) {
            let bits = |number| extended(number, 8 * u32::from(bytes), false);
            let mut enumerators = types.enumerators(id).into_iter();
            self.values_left = self.values_left.saturating_sub(enumerators.len() / ITEMS_PER_VALUE);
            let found = enumerators.find(|(_, number)| bits(*number as u64) == bits(word));
            value.symbol = found.map(|(name, _)| name);
        }
    }

    fn fill_pointer(&mut self, value: &mut TypedValue, object: Object, word: u64) {
        value.value = Value::String(Hex(word).to_string());
        let place = self.names.place(word);
        value.symbol = place.symbol.map(|symbol| match place.offset {
            Some(offset @ 1..) => format!("{symbol}+{offset:#x}"),
            _ => symbol.to_string(),
        });
        if matches!(object.of_type, Type::Pointer(target) if self.is_character(target)) {
            let limit = if object.depth == 0 { MAX_STRING } else { MAX_INNER_STRING };
            // A pointer that leads nowhere is shown without a string.
            self.fill_string(value, VirtAddr(word), limit).unwrap_or_default();
        }
    }

    fn fill_array(
        &mut self,
        value: &mut TypedValue,
        array: Object,
        element: TypeId,
        length: u64,
    ) -> Result<(), MemoryError> {
        let of_type = self.get(element);
        let size = self.types.and_then(|types| size_of_type(types, of_type));
        let mut elements = Vec::new();
        for index in 0..length.min(MAX_ELEMENTS) {
            let Some(size) = size.filter(|_| self.values_left > 0) else { break };
            let address = array.address + index.wrapping_mul(size);
            let depth = array.depth + 1;
            elements.push(self.object(Object {
                of_type,
                declared: Some(element),
                address,
                depth,
            })?);
        }
        value.cut = (elements.len() as u64) < length;
        value.elements = Some(elements);
        Ok(())
    }

    fn fill_record(
        &mut self,
        value: &mut TypedValue,
        record: Object,
        id: TypeId,
    ) -> Result<(), MemoryError> {
        let mut members = Vec::new();
        for member in self.types.map(|types| types.members(id)).unwrap_or_default() {
            if self.values_left == 0 {
                value.cut = true;
                break;
            }
            let read = self.member(record, &member)?;
            members
                .push(TypedValue { name: Some(member.name).filter(|it| !it.is_empty()), ..read });
        }
        value.members = Some(members);
        Ok(())
    }

    fn member(&mut self, record: Object, member: &Member) -> Result<TypedValue, MemoryError> {
        let object = Object {
            of_type: self.get(member.id),
            declared: Some(member.id),
            address: record.address + member.bit_offset / 8,
            depth: record.depth + 1,
        };
        let (Some(width), Type::Integer { signed, .. }) = (member.bit_width, object.of_type) else {
            return self.object(object);
        };
        self.values_left -= 1;
        let shift = member.bit_offset % 8;
        let word = self.load(object.address, (shift + u64::from(width)).div_ceil(8))? >> shift;
        let mut value = self.empty(object);
        self.fill_scalar(&mut value, object, extended(word as u64, width.into(), signed));
        Ok(value)
    }
}
