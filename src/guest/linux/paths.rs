//! The path of an open file, rebuilt from the directory entries and mounts above it.

use super::{
    Kernel, ReadError,
    error::need,
    space::{Space, container_of},
};
use crate::x86::{GuestText, VirtAddr};

const PATH_MAX: usize = 4096;
/// FUSE allows the longest names.
const NAME_MAX: usize = 1024;
/// `dentry_operations` is aligned to this many words, and has no more.
const OPERATIONS_WORDS: usize = 16;
/// The longest name of a kind of namespace, or of a DMA buffer.
const SHORT_NAME: usize = 32;

impl Kernel {
    /// The path of the `struct file` at `file`, from the root of its mount namespace, spelt as
    /// /proc spells it.
    pub(super) fn path_of(&self, space: Space, file: VirtAddr) -> Result<GuestText, ReadError> {
        let layout = self.known_layout()?;
        let vfsmount = space.pointer(file + need!(layout.file_mount))?;
        self.path_at(space, vfsmount, space.pointer(file + need!(layout.file_dentry))?)
    }

    /// The same for the two members of a `struct path`.
    pub(super) fn path_at(
        &self,
        space: Space,
        vfsmount: VirtAddr,
        start: VirtAddr,
    ) -> Result<GuestText, ReadError> {
        let layout = self.known_layout()?;
        let (parent_at, name_at) = (need!(layout.dentry_parent), need!(layout.dentry_name));
        let name_of = |dentry: VirtAddr| space.text(space.pointer(dentry + name_at)?, NAME_MAX);
        let mut mount = container_of(vfsmount, need!(layout.mount_vfsmount));
        let mut dentry = start;

        let has_parent = space.pointer(dentry + parent_at)? != dentry;
        if !has_parent {
            let is_mounted = dentry == space.pointer(mount + need!(layout.mount_root))?;
            if let Some(name) = self.made_up_name(space, dentry, is_mounted)? {
                return Ok(name);
            }
        }
        let deleted = has_parent && space.u64(dentry + need!(layout.dentry_hashed))? == 0;

        // Built backwards, from the file up.
        let mut path: Vec<u8> = Vec::with_capacity(128);
        for _ in 0..PATH_MAX {
            let parent = space.pointer(dentry + parent_at)?;
            if dentry != space.pointer(mount + need!(layout.mount_root))? {
                if parent == dentry {
                    // It has been moved out of the part of its file system that is mounted.
                    return Ok(if deleted { "/ (deleted)" } else { "/" }.into());
                }
                path.extend(name_of(dentry)?.as_bytes().iter().rev().chain(b"/"));
                if path.len() > PATH_MAX {
                    break;
                }
                dentry = parent;
                continue;
            }
            let above = space.pointer(mount + need!(layout.mount_parent))?;
            if above == mount {
                path.extend(path.is_empty().then_some(b'/'));
                path.reverse();
                path.extend(if deleted { " (deleted)" } else { "" }.bytes());
                return Ok(GuestText::from(&path));
            }
            dentry = space.pointer(mount + need!(layout.mount_point))?;
            mount = above;
        }
        Err(ReadError::Damaged { what: "path of the file", at: start })
    }

    /// The name of an object that is in no directory, such as `pipe:[7]`. The kernel has one
    /// function for each kind of name, and that function's symbol tells the kind.
    fn made_up_name(
        &self,
        space: Space,
        dentry: VirtAddr,
        is_mounted: bool,
    ) -> Result<Option<GuestText>, ReadError> {
        let layout = self.known_layout()?;
        let function = match layout.dentry_ops {
            Some(ops) => self.naming_function(space, space.nullable(dentry + ops)?)?,
            None => Some("simple_dname"),
        };
        let Some(function) = function.filter(|&name| !is_mounted || name == "failfs_dname") else {
            return Ok(None);
        };
        let own = space.text(space.pointer(dentry + need!(layout.dentry_name))?, NAME_MAX)?;
        // Without types: the inode follows the name in every release.
        let inode_at = layout.dentry_inode.unwrap_or(need!(layout.dentry_name) + 8);
        let inode = space.pointer(dentry + inode_at)?;
        let numbered = |kind: &[u8]| -> Result<Vec<u8>, ReadError> {
            let number = space.u64(inode + need!(layout.inode_number))?;
            Ok([kind, format!(":[{number}]").as_bytes()].concat())
        };
        let name = match function {
            "simple_dname" => [b"/", own.as_bytes(), b" (deleted)"].concat(),
            "anon_inodefs_dname" => [b"anon_inode:", own.as_bytes()].concat(),
            "pidfs_dname" => b"anon_inode:[pidfd]".to_vec(),
            "failfs_dname" => b"failfs:/".to_vec(),
            "pipefs_dname" => numbered(b"pipe")?,
            "sockfs_dname" => numbered(b"socket")?,
            "ns_dname" => {
                let namespace = space.pointer(inode + need!(layout.inode_private))?;
                let ops = space.pointer(namespace + need!(layout.namespace_ops))?;
                let kind = space.pointer(ops + need!(layout.namespace_kind))?;
                numbered(space.text(kind, SHORT_NAME)?.as_bytes())?
            }
            "dmabuffs_dname" => {
                let buffer = space.pointer(dentry + need!(layout.dentry_private))?;
                let given = match space.nullable(buffer + need!(layout.dma_buffer_name))? {
                    Some(name) => space.text(name, SHORT_NAME)?,
                    None => GuestText::default(),
                };
                [b"/", own.as_bytes(), b":", given.as_bytes()].concat()
            }
            _ => return Err(ReadError::UnknownNaming(dentry)),
        };
        Ok(Some(GuestText::from(&name)))
    }

    /// The symbol of the `d_dname` in `operations`; empty if the kernel's own code lacks it.
    fn naming_function(
        &self,
        space: Space,
        operations: Option<VirtAddr>,
    ) -> Result<Option<&str>, ReadError> {
        let Some(operations) = operations else { return Ok(None) };
        let symbol = |address| self.symbols.resolve(address)?.0.split('.').next();
        if let Some(naming) = self.known_layout()?.dentry_naming {
            return Ok(space.nullable(operations + naming)?.map(|at| symbol(at).unwrap_or("")));
        }
        let all = space.words(operations, OPERATIONS_WORDS)?;
        let mut symbols = all.into_iter().filter_map(|word| symbol(VirtAddr(word)));
        Ok(symbols.find(|name| name.ends_with("_dname")))
    }
}
