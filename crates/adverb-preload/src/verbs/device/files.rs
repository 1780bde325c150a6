//! The helpers that programs read sysfs through.

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs};

use adverb_verbs::{Error, ensure};

use crate::edge::{Count, room};

entry! {
    fn ibv_get_sysfs_path() -> *const c_char {
        static PATH: LazyLock<CString> = LazyLock::new(|| {
            let path = PathBuf::from(env::var_os("SYSFS_PATH").unwrap_or("/sys".into()));
            let trimmed = path.components().collect::<PathBuf>().into_os_string();
            CString::new(trimmed.into_vec()).expect("a variable holds no NUL")
        });
        Ok(PATH.as_ptr())
    }

    fn ibv_read_sysfs_file(
        dir: *const c_char,
        file: *const c_char,
        buf: *mut c_char,
        size: usize,
    ) -> Count {
        ensure!(!dir.is_null() && !file.is_null(), "dir or file is NULL");
        // SAFETY: the program passes strings.
        let path = [dir, file].map(|part| unsafe { CStr::from_ptr(part) }.to_bytes()).join(&b'/');
        let contents = fs::read(OsStr::from_bytes(&path));
        let contents = contents.map_err(|error| Error::system("reading", error).routine())?;
        let line = contents.strip_suffix(b"\n").unwrap_or(&contents);
        let length = line.len();
        ensure!(length < size, "the file has {length} bytes, but size is {size}");
        // SAFETY: the program's buffer has `size` bytes.
        let buf = unsafe { room(buf.cast::<u8>(), length + 1, "buf") }?;
        buf.write_copy_of_slice(&[line, b"\0"].concat());
        Ok(length as c_int)
    }
}
