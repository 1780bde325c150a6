//! The choice between this program's drivers and those of rdma-core.

use std::ffi::CString;

use adverb_families::Nic;
use adverb_nic::{Config, setting};
use anyhow::{Context, Result, ensure};

setting! {
    /// Whose libibverbs and driver a program runs on.
    Driver in "ADVERB_DRIVER" {
        /// This program's.
        #[default]
        Rust = "rust",
        /// The installed rdma-core's.
        Stock = "stock",
    }
}

/// Checks that `nic` is a model, and that rdma-core's driver for it is installed.
pub fn check(nic: Nic, config: &Config) -> Result<()> {
    let model = nic.model(config);
    let model = model.with_context(|| {
        format!("--driver stock needs a model to run on, such as --nic efa, not --nic {nic}")
    })?;
    for library in ["libibverbs.so.1", model.nameplate().stock_library] {
        // SAFETY: the name is a string, and these libraries only register themselves as they load.
        let found =
            !unsafe { libc::dlopen(CString::new(library)?.as_ptr(), libc::RTLD_LAZY) }.is_null();
        ensure!(
            found,
            "--driver stock needs rdma-core's {library}, which is not installed or cannot be loaded: \
             install ibverbs-providers or libibverbs, or put its directory in LD_LIBRARY_PATH"
        );
    }
    Ok(())
}
