//! The layout of a C type: where each member lies, or what each enumerator is.

use super::{Enumerator, MemberLayout, TypeLayout};
use crate::guest::spelling::spell;
use crate::guest::types::{Declaration, MAX_NESTING, Type, TypeId, Types, size_of_type};

const MAX_MEMBERS: usize = 1 << 14;

/// `name` is that of a structure, a union, an enumeration or a typedef, with its keyword or without.
pub(super) fn layout(types: &dyn Types, name: &str) -> Option<TypeLayout> {
    let name = name.trim();
    let id = match name.split_once(' ') {
        Some(("struct" | "union", name)) => types.record(name.trim())?,
        Some(("enum", name)) => types.named(name.trim())?,
        _ => types.record(name).or_else(|| types.named(name))?,
    };
    let of_type = types.get(id);
    let enumerators = types.enumerators(id).into_iter();
    Some(TypeLayout {
        name: spell(types, id, ""),
        same_as: match types.declaration(id) {
            Declaration::Typedef(_, inner) => Some(spell(types, inner, "")),
            _ => None,
        },
        size: size_of_type(types, of_type),
        members: members(types, id, 0, 0, &mut { MAX_MEMBERS }),
        enumerators: enumerators.map(|(name, value)| Enumerator { name, value }).collect(),
    })
}

/// Offsets count from the outermost structure, in which this one starts at the bit `start`.
fn members(
    types: &dyn Types,
    record: TypeId,
    start: u64,
    depth: u32,
    left: &mut usize,
) -> Vec<MemberLayout> {
    let mut described = Vec::new();
    let (Type::Record { id, .. }, ..MAX_NESTING) = (types.get(record), depth) else {
        return described;
    };
    for member in types.members(id) {
        let Some(fewer) = left.checked_sub(1) else { break };
        *left = fewer;
        let bit = start.wrapping_add(member.bit_offset);
        // A structure without a name cannot be looked up, so it is shown in place.
        let is_nameless =
            matches!(types.declaration(member.id), Declaration::Tagged(_, name) if name.is_empty());
        let is_shown = is_nameless || member.name.is_empty();
        described.push(MemberLayout {
            of_type: spell(types, member.id, ""),
            declaration: spell(types, member.id, &member.name),
            offset: bit / 8,
            size: size_of_type(types, types.get(member.id)),
            bit_offset: member.bit_width.map(|_| (bit % 8) as u8),
            bits: member.bit_width,
            members: if is_shown {
                members(types, member.id, bit, depth + 1, left)
            } else {
                Vec::new()
            },
            name: Some(member.name).filter(|name| !name.is_empty()),
        });
    }
    described
}
