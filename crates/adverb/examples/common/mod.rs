//! What the examples share: running one side, or both in two processes.

use std::env;
use std::ffi::OsStr;
use std::process::Command;
use std::thread;

use adverb::{Device, Listener};
use anyhow::{Result, ensure};

/// With neither option, the example runs both sides, in two processes.
#[derive(clap::Parser)]
pub struct Sides {
    /// Be only the server
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Option<String>,
    /// Be only the client
    #[arg(long, value_name = "ADDRESS:PORT", conflicts_with = "listen")]
    dial: Option<String>,
}

impl Sides {
    /// Runs what was asked for. A client that it starts is given `arguments` too.
    pub fn run(
        self,
        arguments: &[&OsStr],
        server: impl FnOnce(&Device, Listener) -> Result<()> + Send + 'static,
        client: impl FnOnce(&Device, &str) -> Result<()>,
    ) -> Result<()> {
        let device = Device::open()?;
        if let Some(address) = self.dial {
            return client(&device, &address);
        }
        let listener = Listener::bind(&device, self.listen.as_deref().unwrap_or("127.0.0.1:0"))?;
        let address = listener.local_addr().to_string();
        if self.listen.is_some() {
            println!("listening at {address}");
            return server(&device, listener);
        }
        // On a thread, so that a client that never dials cannot leave this process waiting.
        let serving = thread::spawn(move || server(&device, listener));
        let status = Command::new(env::current_exe()?)
            .args(["--dial", &address])
            .args(arguments)
            .status()?;
        if status.success() || serving.is_finished() {
            serving.join().expect("the server panicked")?;
        }
        ensure!(status.success(), "the client ended with {status}");
        Ok(())
    }
}
