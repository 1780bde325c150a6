//! Builds the C programs in `tests/c`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use super::Sandbox;

/// Builds `tests/c/loader/NAME.c` in a sandbox, as the program `NAME`.
pub fn build(sandbox: &Sandbox, name: &str, flags: &str) {
    sandbox.install(format!("crates/adverb-cli/tests/c/loader/{name}.c"));
    sandbox.plain(&format!("cc -D_GNU_SOURCE -Wall -Werror -o {name} {name}.c {flags}")).succeeds();
}

/// Builds the program in the folder `tests/c/NAME`, once, for a sandbox to install.
pub fn compile(name: &str) -> PathBuf {
    static BUILT: Mutex<BTreeMap<String, PathBuf>> = Mutex::new(BTreeMap::new());
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    built.entry(name.into()).or_insert_with(|| compile_cases(name)).clone()
}

fn compile_cases(name: &str) -> PathBuf {
    let out = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/c/build");
    let output = Command::new(script).arg(name).arg(out).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    out.join(name)
}
