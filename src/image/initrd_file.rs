//! The initrd that the user named, and what is wrong with it if Linux panics.

use super::{Blob, each_initrd_file};
use std::io::ErrorKind;
use std::path::PathBuf;

/// bzip2, LZMA and LZO, which Linux may unpack and we do not.
const OTHER_FORMATS: [&[u8]; 3] = [b"BZh", b"\x5d\x00\x00", b"\x89LZO"];

#[derive(Debug, Clone)]
pub struct InitrdFile {
    pub path: PathBuf,
    pub bytes: Blob,
}

impl InitrdFile {
    /// Why Linux cannot have unpacked it. This reads all of it.
    pub fn problem(&self) -> Option<String> {
        if OTHER_FORMATS.iter().any(|magic| self.bytes.starts_with(magic)) {
            return None;
        }
        let mut files = 0;
        let read = each_initrd_file(&self.bytes, &mut |_, _| {
            files += 1;
            Ok(())
        });
        let name = self.path.display();
        match read {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Some(format!(
                "the initrd {name} is a cpio archive that is cut short, or none at all"
            )),
            _ if files == 0 => Some(format!(
                "the initrd {name} is not a cpio archive with files in it; \
                 `find . | cpio -o -H newc` makes one, and --disk takes a file system's image"
            )),
            Err(error) => Some(format!("the initrd {name} may be damaged: {error}")),
            Ok(()) => None,
        }
    }
}
