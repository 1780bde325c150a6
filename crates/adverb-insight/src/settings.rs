//! What the layer is to do, and the environment variables that carry that.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use adverb_abi::is_on;
use adverb_nic::{Config, variable};
use adverb_verbs::Result;
use adverb_verbs::provider::Device;

use crate::capture::CaptureFile;
use crate::{Faults, layer};

const STRICT: &str = "ADVERB_STRICT";
const FAULT: &str = "ADVERB_FAULT";
const SEED: &str = "ADVERB_SEED";
const CAPTURE: &str = "ADVERB_CAPTURE";

/// What the layer is to do. By default that is nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// Whether the device is as awkward as verbs allows, and reports what works only by luck.
    pub strict: bool,
    /// The faults to inject.
    pub faults: Faults,
    /// The source of every choice that is left to chance.
    pub seed: u64,
    /// The pcapng file that traffic is added to.
    pub capture: Option<PathBuf>,
}

impl Settings {
    /// The defaults, overridden by whichever `ADVERB_*` variables are set and not empty.
    pub fn from_env() -> Result<Self> {
        Ok(Self {
            strict: is_on(&variable::<String>(STRICT)?),
            faults: variable(FAULT)?,
            seed: variable(SEED)?,
            capture: env::var_os(CAPTURE).filter(|path| !path.is_empty()).map(PathBuf::from),
        })
    }

    /// The variables that give another process these settings.
    pub fn variables(&self) -> [(&'static str, OsString); 4] {
        [
            (STRICT, u8::from(self.strict).to_string().into()),
            (FAULT, self.faults.to_string().into()),
            (SEED, self.seed.to_string().into()),
            (CAPTURE, self.capture.clone().unwrap_or_default().into()),
        ]
    }

    /// Creates the capture if there is to be one, and checks that it can be added to.
    pub fn prepare(&self) -> Result<()> {
        self.capture.as_deref().map(CaptureFile::open).transpose().map(drop)
    }

    /// Gives a software NIC its part in these settings.
    pub fn configure(&self, config: Config) -> Config {
        Config { strict: self.strict, ..config }
    }

    /// Puts the layer over `device`, if it has anything to do.
    pub fn wrap(&self, device: Arc<dyn Device>) -> Arc<dyn Device> {
        let is_idle = !self.strict && self.faults.is_empty() && self.capture.is_none();
        if is_idle { device } else { Arc::new(layer::Device::new(device, self.clone())) }
    }
}
