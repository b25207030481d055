//! C expressions over a guest's memory, such as `file->f_path.dentry->d_name.name`. An expression is
//! parsed, compiled against the guest's types into an [`Access`], and then read any number of times.

mod access;
mod compile;
mod located;
mod syntax;
#[cfg(test)]
mod tests;

pub use access::Access;
pub use compile::{Operand, TypeError, compile, locate};
pub use located::Located;
pub use syntax::{Expression, Format, SyntaxError};
