//! From an expression and the guest's types to an [`Access`], by the rules of C.

use super::access::{Access, Output, Step};
use super::located::Located;
use super::syntax::{Expression, Format};
use crate::guest::types::{Member, Type, TypeId, Types, size_of_type};
use crate::util::did_you_mean;

/// The longest string that is read.
const MAX_STRING: u64 = 4096;
/// The anonymous members that the search for one name may enter.
const MAX_ANONYMOUS: usize = 256;

/// What a name in an expression stands for.
#[derive(Debug, Clone, Copy)]
pub struct Operand {
    /// Its place among the inputs of [`Access::read`].
    pub input: usize,
    pub of_type: Type,
    /// Whether the input is its address, as for a variable, and not its value.
    pub in_memory: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum TypeError {
    #[error("the kernel has no types; pass --vmlinux, or build it with CONFIG_DEBUG_INFO_BTF=y")]
    NoTypes,
    #[error("the kernel has no structure or union `{0}`")]
    NoRecord(String),
    #[error("there is no member `{name}`{hint}")]
    NoMember { name: String, hint: String },
    #[error("what comes before `{0}` is a pointer; write ->{0}")]
    NeedsArrow(String),
    #[error("what comes before `{0}` is no structure; cast it, as in ((struct file *)$arg1)->{0}")]
    NotRecord(String),
    #[error(
        "->, * and [] need a pointer or an array with a known type; after a structure, write ."
    )]
    NotPointer,
    #[error(
        "it is a whole structure or array; name a member or an element, or use & for its address"
    )]
    NotScalar,
    #[error("it is in a register, and has no address")]
    NoAddress,
    #[error("only a pointer or an array can be read as a string")]
    NotString,
    #[error("values of its type cannot be read")]
    Unsupported,
}

/// A part of an expression: how to get it, and what it is.
struct Term {
    input: Option<usize>,
    steps: Vec<Step>,
    of_type: Type,
    /// The same with its typedefs, for a member or an element.
    declared: Option<TypeId>,
    /// Whether the steps lead to its address.
    in_memory: bool,
}

/// Explains a name, which may stand for the argument with this number.
type Scope<'a, E> = &'a mut dyn FnMut(&str, Option<u64>) -> Result<Operand, E>;

/// Without a `format`, the value is shown as its type suggests.
pub fn compile<E: From<TypeError>>(
    expression: &Expression,
    format: Option<Format>,
    types: Option<&dyn Types>,
    scope: Scope<'_, E>,
) -> Result<Access, E> {
    let compiler = Compiler { types };
    let term = compiler.term(expression, scope)?;
    Ok(compiler.finish(term, format)?)
}

/// Like [`compile`], but without a `format` the value may also be a whole structure or array.
pub fn locate<E: From<TypeError>>(
    expression: &Expression,
    format: Option<Format>,
    types: Option<&dyn Types>,
    scope: Scope<'_, E>,
) -> Result<Located, E> {
    let compiler = Compiler { types };
    let term = compiler.term(expression, scope)?;
    if format.is_some() {
        let access = compiler.finish(term, format)?;
        return Ok(Located {
            access,
            format,
            of_type: Type::Word,
            declared: None,
            in_memory: false,
        });
    }
    let Term { input, steps, of_type, declared, in_memory } = term;
    if matches!(of_type, Type::Void | Type::Other) {
        return Err(TypeError::Unsupported.into());
    }
    let access = Access { input, steps, output: Output::Hex };
    Ok(Located { access, format, of_type, declared, in_memory })
}

struct Compiler<'a> {
    types: Option<&'a dyn Types>,
}

impl Compiler<'_> {
    fn get(&self, id: TypeId) -> Type {
        self.types.map_or(Type::Other, |types| types.get(id))
    }

    fn term<E: From<TypeError>>(
        &self,
        expression: &Expression,
        scope: Scope<'_, E>,
    ) -> Result<Term, E> {
        Ok(match expression {
            Expression::Name { name, argument } => {
                let Operand { input, of_type, in_memory } = scope(name, *argument)?;
                Term { input: Some(input), steps: Vec::new(), of_type, declared: None, in_memory }
            }
            Expression::Number(number) => {
                let steps = vec![Step::Add(*number)];
                Term { input: None, steps, of_type: Type::Word, declared: None, in_memory: false }
            }
            Expression::Member(of, name) => self.member(self.term(of, scope)?, name)?,
            Expression::Index(of, index) => self.element(self.term(of, scope)?, *index)?,
            Expression::Target(of) => self.element(self.term(of, scope)?, 0)?,
            Expression::Address(of) => match self.term(of, scope)? {
                term if term.in_memory => {
                    Term { of_type: Type::Word, declared: None, in_memory: false, ..term }
                }
                _ => return Err(TypeError::NoAddress.into()),
            },
            Expression::Cast(name, of) => {
                let record = self.types.ok_or(TypeError::NoTypes)?.record(name);
                let record = record.ok_or_else(|| TypeError::NoRecord(name.clone()))?;
                Term {
                    of_type: Type::Pointer(record),
                    declared: None,
                    ..value(self.term(of, scope)?)?
                }
            }
            Expression::Offset(offset, of) => {
                let mut term = value(self.term(of, scope)?)?;
                term.steps.push(Step::Add(*offset));
                Term { of_type: Type::Word, declared: None, in_memory: true, ..term }
            }
        })
    }

    /// `term[index]`. A word without a type points to further words.
    fn element(&self, term: Term, index: u64) -> Result<Term, TypeError> {
        let declared = match term.of_type {
            Type::Pointer(element) | Type::Array { element, .. } => Some(element),
            Type::Word => None,
            _ => return Err(TypeError::NotPointer),
        };
        let element = declared.map_or(Type::Word, |id| self.get(id));
        let size = if index == 0 { Some(0) } else { self.size(element) };
        let mut term = value(term)?;
        term.steps.push(Step::Add(index.wrapping_mul(size.ok_or(TypeError::NotPointer)?)));
        let term = Term { of_type: element, declared, in_memory: true, ..term };
        if element == Type::Word { value(term) } else { Ok(term) }
    }

    fn size(&self, of_type: Type) -> Option<u64> {
        self.types.map_or(of_type.bytes(), |types| size_of_type(types, of_type))
    }

    /// The named members of a record, with those of its anonymous members.
    fn members(&self, record: TypeId) -> Vec<Member> {
        let Some(types) = self.types else { return Vec::new() };
        let mut named = Vec::new();
        let mut waiting = vec![(record, 0u64)];
        for _ in 0..MAX_ANONYMOUS {
            let Some((record, start)) = waiting.pop() else { break };
            for mut member in types.members(record) {
                member.bit_offset = member.bit_offset.wrapping_add(start);
                if !member.name.is_empty() {
                    named.push(member);
                } else if let Type::Record { id, .. } = types.get(member.id) {
                    waiting.push((id, member.bit_offset));
                }
            }
        }
        named
    }

    fn member(&self, mut term: Term, name: &str) -> Result<Term, TypeError> {
        let members = match term.of_type {
            Type::Record { id, .. } => self.members(id),
            Type::Pointer(_) => return Err(TypeError::NeedsArrow(name.into())),
            _ if self.types.is_none() => return Err(TypeError::NoTypes),
            _ => return Err(TypeError::NotRecord(name.into())),
        };
        let Some(member) = members.iter().find(|member| member.name == name) else {
            let hint = did_you_mean(name, members.iter().map(|member| member.name.as_str()));
            return Err(TypeError::NoMember { name: name.into(), hint });
        };
        term.of_type = self.get(member.id);
        term.declared = Some(member.id);
        let mut shift = member.bit_offset;
        if term.in_memory {
            term.steps.push(Step::Add(shift / 8));
            shift %= 8;
            if member.bit_width.is_none() {
                return Ok(term);
            }
        }
        // A bit field, or a part of a small structure that is passed in a register.
        let whole = term.of_type.bytes().map(|bytes| bytes.saturating_mul(8));
        let width = member.bit_width.map(u64::from).or(whole);
        let width = width.filter(|&width| width > 0 && shift.saturating_add(width) <= 64);
        let width = width.ok_or(TypeError::Unsupported)?;
        if term.in_memory {
            term.steps.push(Step::Load((shift + width).div_ceil(8) as u8));
        }
        let signed = matches!(term.of_type, Type::Integer { signed: true, .. });
        term.steps.push(Step::Bits { shift: shift as u8, width: width as u8, signed });
        Ok(Term { in_memory: false, ..term })
    }

    fn finish(&self, mut term: Term, format: Option<Format>) -> Result<Access, TypeError> {
        let format = match (format, term.of_type) {
            (Some(format), _) => format,
            (None, Type::Integer { signed: true, .. }) => Format::Signed(None),
            (None, Type::Integer { signed: false, .. }) => Format::Unsigned(None),
            (None, Type::Array { element, .. }) if self.get(element).bytes() == Some(1) => {
                Format::String
            }
            (None, _) => Format::Hex(None),
        };
        let (bits, output) = match format {
            Format::Signed(bits) => (bits, Output::Signed),
            Format::Unsigned(bits) => (bits, Output::Unsigned),
            Format::Hex(bits) => (bits, Output::Hex),
            Format::String => return string(term),
        };
        let own_bits = match term.of_type {
            Type::Array { .. } => return Err(TypeError::NotScalar),
            Type::Integer { bytes, .. } => bytes * 8,
            // Only the bytes that are asked for have to be there.
            Type::Word if term.in_memory => {
                term.of_type = Type::integer((bits.unwrap_or(64) / 8).into(), false);
                64
            }
            _ => 64,
        };
        let Term { input, mut steps, .. } = value(term)?;
        let signed = output == Output::Signed;
        steps.push(Step::Bits { shift: 0, width: bits.unwrap_or(own_bits), signed });
        Ok(Access { input, steps, output })
    }
}

/// The term as a number. That of an array is its address.
fn value(mut term: Term) -> Result<Term, TypeError> {
    let (bytes, signed) = match term.of_type {
        Type::Integer { bytes, signed } => (bytes, signed),
        Type::Pointer(_) | Type::Word => (8, false),
        Type::Array { .. } if term.in_memory => return Ok(Term { in_memory: false, ..term }),
        Type::Record { .. } => return Err(TypeError::NotScalar),
        Type::Array { .. } | Type::Void | Type::Other => return Err(TypeError::Unsupported),
    };
    if term.in_memory {
        term.steps.push(Step::Load(bytes));
    }
    // A register's bits above a narrow argument are undefined.
    if bytes < 8 {
        term.steps.push(Step::Bits { shift: 0, width: bytes * 8, signed });
    }
    Ok(Term { in_memory: false, ..term })
}

fn string(term: Term) -> Result<Access, TypeError> {
    let limit = match term.of_type {
        // A flexible array has no length.
        Type::Array { length: length @ 1.., .. } => length.min(MAX_STRING),
        Type::Array { .. } | Type::Pointer(_) | Type::Word => MAX_STRING,
        Type::Integer { bytes: 8, .. } => MAX_STRING,
        _ => return Err(TypeError::NotString),
    };
    // As in kprobe events, `+0(%si):string` is the string at RSI.
    let is_place = term.of_type == Type::Word && term.in_memory;
    let Term { input, steps, .. } = if is_place { term } else { value(term)? };
    Ok(Access { input, steps, output: Output::String(limit as u16) })
}
