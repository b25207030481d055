//! Writes a type as C declares it.

use super::types::{Declaration, Type, TypeId, Types};

/// The types that one spelling may go through. Damaged types can refer to themselves.
const MAX_STEPS: u32 = 64;
const MAX_BYTES: usize = 512;

/// The declaration of `name` with the type `id`; with an empty name, the type alone.
pub fn spell(types: &dyn Types, id: TypeId, name: &str) -> String {
    let mut text = declare(types, id, name.to_owned(), &mut { MAX_STEPS });
    if text.len() > MAX_BYTES {
        text.replace_range(text.floor_char_boundary(MAX_BYTES).., "...");
    }
    text
}

/// The same for a type that was never declared, such as that of a cast.
pub fn spell_bare(types: &dyn Types, of_type: Type) -> Option<String> {
    match of_type {
        Type::Pointer(target) => Some(spell(types, target, "*")),
        Type::Record { id, .. } => Some(spell(types, id, "")),
        _ => None,
    }
}

fn joined(first: &str, second: &str) -> String {
    let space = if first.is_empty() || second.is_empty() { "" } else { " " };
    format!("{first}{space}{second}")
}

/// `[]` and `()` bind more tightly than `*`.
fn grouped(declarator: String) -> String {
    if declarator.starts_with('*') { format!("({declarator})") } else { declarator }
}

fn declare(types: &dyn Types, mut id: TypeId, mut declarator: String, steps: &mut u32) -> String {
    let mut qualifiers = String::new();
    let base = loop {
        let Some(left) = steps.checked_sub(1) else { break "...".to_owned() };
        *steps = left;
        id = match types.declaration(id) {
            Declaration::Base(name) | Declaration::Typedef(name, _) => break name,
            Declaration::Tagged(keyword, name) => break joined(keyword, &name),
            Declaration::Qualified(qualifier, inner) => {
                // An array's qualifier is repeated on its element.
                if !qualifiers.contains(qualifier) {
                    qualifiers = joined(&qualifiers, qualifier);
                }
                inner
            }
            Declaration::Pointer(target) => {
                declarator = format!("*{}", joined(&std::mem::take(&mut qualifiers), &declarator));
                target
            }
            Declaration::Array(element, length) => {
                let length = if length == 0 { String::new() } else { length.to_string() };
                declarator = format!("{}[{length}]", grouped(declarator));
                element
            }
            Declaration::Function(result, parameters) => {
                let mut spelled = Vec::new();
                for parameter in parameters.into_iter().take(*steps as usize) {
                    spelled.push(match parameter {
                        TypeId::VOID => "...".to_owned(),
                        _ => declare(types, parameter, String::new(), steps),
                    });
                }
                let list = if spelled.is_empty() { "void".to_owned() } else { spelled.join(", ") };
                declarator = format!("{}({list})", grouped(declarator));
                result
            }
        };
    };
    joined(&joined(&qualifiers, &base), &declarator)
}
