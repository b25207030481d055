//! The file that a task's descriptor stands for, named as /proc/PID/fd names it.

use super::{Kernel, ReadError, error::need, space::Space};
use crate::x86::{GuestText, PhysAddr, PhysMemory, VirtAddr};
use linux_raw_sys::general::AT_FDCWD;

impl Kernel {
    /// None if the descriptor is not open. `AT_FDCWD` gives the current directory. `place` is the
    /// physical address of `task`.
    pub fn descriptor_path(
        &self,
        memory: &dyn PhysMemory,
        task: VirtAddr,
        place: PhysAddr,
        descriptor: i32,
    ) -> Result<Option<GuestText>, ReadError> {
        let layout = self.known_layout()?;
        let direct_map = Some(task.0.wrapping_sub(place.0));
        let space = Space { direct_map, ..self.space(memory) };
        if descriptor == AT_FDCWD {
            let fs = space.pointer(task + need!(layout.task_fs))?;
            let mount = space.pointer(fs + need!(layout.fs_mount))?;
            let dentry = space.pointer(fs + need!(layout.fs_dentry))?;
            return self.path_at(space, mount, dentry).map(Some);
        }
        let files = space.pointer(task + need!(layout.task_files))?;
        let table = space.pointer(files + need!(layout.files_table))?;
        let index = descriptor as u32;
        // The table starts with its size.
        if index >= space.u32(table)? {
            return Ok(None);
        }
        let slots = space.pointer(table + need!(layout.table_files))?;
        let Some(file) = space.nullable(slots + 8 * u64::from(index))? else { return Ok(None) };
        self.path_of(space, file).map(Some)
    }
}
