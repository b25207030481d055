//! What a task has open: its descriptors, its program, and its current and root directories.

use super::ProcessReader;
use crate::guest::linux::{ReadError, error::need};
use crate::x86::{GuestText, VirtAddr};
use linux_raw_sys::general::{
    NSFS_MAGIC, O_CLOEXEC, S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFLNK, S_IFMT, S_IFREG, S_IFSOCK,
    SOCKFS_MAGIC,
};

/// A table of this size takes 128 MiB.
const MAX_SLOTS: usize = 1 << 24;
/// As many as one word of the table's bitmaps covers. A table's size is a multiple of it.
const SLOTS_AT_ONCE: usize = 64;

#[derive(Debug, Clone, Copy)]
pub struct Descriptor {
    pub number: u32,
    file: VirtAddr,
    close_on_exec: bool,
}

/// As /proc/PID/fd and /proc/PID/fdinfo describe it.
#[derive(Debug, Clone)]
pub struct OpenFile {
    pub path: Result<GuestText, ReadError>,
    pub kind: &'static str,
    pub flags: u32,
    pub position: i64,
    pub inode: u64,
    pub device: (u32, u32),
    pub mount_id: u32,
}

impl ProcessReader<'_> {
    /// The task's `files_struct`, which threads usually share. None once it has exited.
    pub fn descriptor_table(&self, task: VirtAddr) -> Result<Option<VirtAddr>, ReadError> {
        let layout = self.layout;
        Ok(self.space.nullable(task + need!(layout.task_files))?)
    }

    /// Those that are open in the `files_struct` at `files`. `room` is how many there may be.
    pub fn descriptors(&self, files: VirtAddr, room: usize) -> Result<Vec<Descriptor>, ReadError> {
        let (layout, space) = (self.layout, self.space);
        let what = "table of descriptors";
        let table = space.pointer(files + need!(layout.files_table))?;
        // The table starts with its size.
        let size = space.u32(table)? as usize;
        if size > MAX_SLOTS {
            return Err(ReadError::TooLong { what, limit: MAX_SLOTS });
        }
        let slots = space.pointer(table + need!(layout.table_files))?;
        let bitmap = space.pointer(table + need!(layout.table_close_on_exec))?;
        let mut open = Vec::new();
        for first in (0..size).step_by(SLOTS_AT_ONCE) {
            let files = space.words(slots + first as u64 * 8, SLOTS_AT_ONCE.min(size - first))?;
            let closing = space.u64(bitmap + first as u64 / 8)?;
            for (index, &file) in files.iter().enumerate().filter(|(_, file)| **file != 0) {
                open.push(Descriptor {
                    number: (first + index) as u32,
                    file: VirtAddr(file),
                    close_on_exec: closing >> index & 1 != 0,
                });
            }
            if open.len() > room {
                return Err(ReadError::TooLong { what, limit: room });
            }
        }
        Ok(open)
    }

    pub fn open_file(&self, descriptor: Descriptor) -> Result<OpenFile, ReadError> {
        let (layout, space, file) = (self.layout, self.space, descriptor.file);
        let inode = space.pointer(file + need!(layout.file_inode))?;
        let file_system = space.pointer(inode + need!(layout.inode_super))?;
        let device = space.u32(file_system + need!(layout.super_device))?;
        let magic = space.u32(file_system + need!(layout.super_magic))?;
        let path = self.kernel.path_of(space, file);
        let is_anonymous = path.as_ref().is_ok_and(|it| it.as_bytes().starts_with(b"anon_inode:"));
        let kind = match u32::from(space.u16(inode + need!(layout.inode_mode))?) & S_IFMT {
            _ if is_anonymous => "anonymous",
            _ if magic == NSFS_MAGIC => "namespace",
            S_IFREG => "file",
            S_IFDIR => "directory",
            S_IFCHR => "char",
            S_IFBLK => "block",
            S_IFIFO => "pipe",
            S_IFSOCK => "socket",
            S_IFLNK => "link",
            _ => "anonymous",
        };
        let flags = space.u32(file + need!(layout.file_flags))?;
        let vfsmount = space.pointer(file + need!(layout.file_mount))?;
        let to_id = need!(layout.mount_id).wrapping_sub(need!(layout.mount_vfsmount));
        Ok(OpenFile {
            path,
            kind,
            flags: flags | if descriptor.close_on_exec { O_CLOEXEC } else { 0 },
            position: space.u64(file + need!(layout.file_position))? as i64,
            inode: space.u64(inode + need!(layout.inode_number))?,
            device: (device >> 20, device & 0xf_ffff),
            mount_id: space.u32(vfsmount + to_id)?,
        })
    }

    /// The `struct sock` behind a descriptor, if it is a socket's.
    pub fn sock_of(&self, descriptor: Descriptor) -> Result<Option<VirtAddr>, ReadError> {
        let (layout, space, file) = (self.layout, self.space, descriptor.file);
        let inode = space.pointer(file + need!(layout.file_inode))?;
        let file_system = space.pointer(inode + need!(layout.inode_super))?;
        if space.u32(file_system + need!(layout.super_magic))? != SOCKFS_MAGIC {
            return Ok(None);
        }
        // One that was opened with O_PATH has no socket.
        match space.nullable(file + need!(layout.file_private))? {
            Some(socket) => Ok(space.nullable(socket + need!(layout.socket_sock))?),
            None => Ok(None),
        }
    }

    /// As /proc/PID/exe names it.
    pub fn program(&self, mm: VirtAddr) -> Result<Option<GuestText>, ReadError> {
        let layout = self.layout;
        let file = self.space.nullable(mm + need!(layout.mm_exe))?;
        file.map(|file| self.kernel.path_of(self.space, file)).transpose()
    }

    /// The current and the root directory. None once the task has exited.
    pub fn directories(&self, task: VirtAddr) -> Result<Option<[GuestText; 2]>, ReadError> {
        let (layout, space) = (self.layout, self.space);
        let Some(fs) = space.nullable(task + need!(layout.task_fs))? else { return Ok(None) };
        let path = |mount: u64, dentry: u64| {
            self.kernel.path_at(space, space.pointer(fs + mount)?, space.pointer(fs + dentry)?)
        };
        Ok(Some([
            path(need!(layout.fs_mount), need!(layout.fs_dentry))?,
            path(need!(layout.fs_root_mount), need!(layout.fs_root_dentry))?,
        ]))
    }
}
