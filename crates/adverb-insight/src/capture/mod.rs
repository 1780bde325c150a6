//! Requests and their answers, as the RoCEv2 packets that would carry them.
//!
//! The requester writes both: a request as the device gets it, and the answer as the program polls
//! its completion. So a capture is the same whichever way the bytes really went.

mod file;
mod frames;
mod trace;

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::sync::Arc;

use adverb_verbs::provider::Device;
use adverb_verbs::{AddressVector, AhId, QpNumber, Result};
use adverb_wire::roce::Flow;

pub use self::file::CaptureFile;
pub use self::trace::Trace;

/// One context's part in a capture.
pub struct Capture {
    file: CaptureFile,
    device: Arc<dyn Device>,
    pub paths: HashMap<AhId, AddressVector>,
}

impl Capture {
    pub fn open(path: &Path, device: Arc<dyn Device>) -> Result<Self> {
        Ok(Self { file: CaptureFile::open(path)?, device, paths: HashMap::new() })
    }

    /// A path that has only LIDs appears as one on the loopback address.
    fn flow(&self, path: &AddressVector, qp: QpNumber) -> Flow {
        let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
        let flow = Flow::new(loopback, 0xc000 | qp.0 as u16, loopback);
        let Some(route) = path.global else { return flow };
        let source = self.device.gid(path.port, route.source_index.into()).ok().flatten();
        Flow {
            source: source.map_or(flow.source, |entry| entry.gid),
            destination: route.destination,
            traffic_class: route.traffic_class,
            ..flow
        }
    }
}
