//! C types, as far as reading a value needs them. BTF and DWARF both answer through [`Types`].

/// One type of a [`Types`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TypeId(pub u64);

impl TypeId {
    pub const VOID: Self = Self(0);
}

/// A type, with its typedefs and qualifiers taken off.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Type {
    Void,
    /// Also a boolean or an enumeration.
    Integer {
        bytes: u8,
        signed: bool,
    },
    Pointer(TypeId),
    Array {
        element: TypeId,
        length: u64,
    },
    /// A structure or a union.
    Record {
        id: TypeId,
        bytes: u64,
    },
    /// Eight bytes of which nothing is known, such as a register's.
    Word,
    /// A function, a floating-point number, or a damaged description.
    Other,
}

impl Type {
    pub fn integer(bytes: u64, signed: bool) -> Self {
        match bytes {
            1 | 2 | 4 | 8 => Self::Integer { bytes: bytes as u8, signed },
            _ => Self::Other,
        }
    }

    /// None for an array, whose size takes a look at its element.
    pub fn bytes(self) -> Option<u64> {
        match self {
            Self::Integer { bytes, .. } => Some(bytes.into()),
            Self::Pointer(_) | Self::Word => Some(8),
            Self::Record { bytes, .. } => Some(bytes),
            Self::Void | Self::Array { .. } | Self::Other => None,
        }
    }
}

#[derive(Debug, Clone)]
pub struct Member {
    /// Empty for an anonymous structure or union.
    pub name: String,
    pub id: TypeId,
    pub bit_offset: u64,
    /// Only for a bit field.
    pub bit_width: Option<u8>,
}

#[derive(Debug, Clone)]
pub struct Prototype {
    pub parameters: Vec<(String, TypeId)>,
    pub result: TypeId,
}

/// One step of a type as the source has it, typedefs and qualifiers included.
#[derive(Debug, Clone)]
pub enum Declaration {
    /// Such as `int` or `void`; `?` for what is not understood.
    Base(String),
    /// `struct`, `union` or `enum`, with a name that may be empty.
    Tagged(&'static str, String),
    Typedef(String, TypeId),
    Qualified(&'static str, TypeId),
    Pointer(TypeId),
    Array(TypeId, u64),
    /// The result and the parameters, of which a void one stands for `...`.
    Function(TypeId, Vec<TypeId>),
}

/// How many typedefs, arrays or anonymous members may lie inside each other.
pub const MAX_NESTING: u32 = 16;

/// The types of one kernel or module.
pub trait Types {
    fn get(&self, id: TypeId) -> Type;
    /// The members of a [`Type::Record`].
    fn members(&self, id: TypeId) -> Vec<Member>;
    /// The structure or union with this name.
    fn record(&self, name: &str) -> Option<TypeId>;
    fn prototype(&self, function: &str) -> Option<Prototype>;
    fn declaration(&self, id: TypeId) -> Declaration;
    /// The names and values of an enumeration, also behind a typedef. Other types have none.
    fn enumerators(&self, id: TypeId) -> Vec<(String, i64)>;
    /// The typedef, enumeration or base type with this name.
    fn named(&self, name: &str) -> Option<TypeId>;
    /// The type of a global variable.
    fn variable(&self, name: &str) -> Option<TypeId>;
}

/// The size of any type that has one, also of an array.
pub fn size_of_type(types: &dyn Types, mut of_type: Type) -> Option<u64> {
    let mut count = 1u64;
    for _ in 0..MAX_NESTING {
        let Type::Array { element, length } = of_type else { break };
        count = count.checked_mul(length)?;
        of_type = types.get(element);
    }
    count.checked_mul(of_type.bytes()?)
}

/// The type that `id` is, without its typedefs and qualifiers.
pub fn underlying(types: &dyn Types, mut id: TypeId) -> TypeId {
    for _ in 0..MAX_NESTING {
        match types.declaration(id) {
            Declaration::Typedef(_, inner) | Declaration::Qualified(_, inner) => id = inner,
            _ => break,
        }
    }
    id
}
