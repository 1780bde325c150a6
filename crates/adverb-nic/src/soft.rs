//! The software NIC as a device.

use std::sync::Arc;

use adverb_sys::tally::Count;
use adverb_verbs::{
    DeviceAttributes, Error, GidEntry, Identity, PortAttributes, PortCounters, PortState, Result,
    Transport, cm, ensure, provider,
};

use crate::context::Context;
use crate::fabric::board::Board;
use crate::fabric::{Directory, Fabric, tally};
use crate::host::Exports;
use crate::limits;
use crate::port::{self, DevicePort};
use crate::runtime::OpenDevice;
use crate::{Config, Link};

/// The physical states of a port that has no carrier, and of one that has been taken down.
const POLLING: u8 = 2;
const DISABLED: u8 = 3;

/// The software NIC. Making one touches nothing; opening it joins the fabric.
pub struct SoftDevice {
    config: Config,
    identity: Identity,
}

/// What this machine lets the software NIC do.
#[derive(Debug)]
pub struct Probe {
    /// Whether a process can join the fabric.
    pub fabric: Result<()>,
    /// Whether a process can let its peers access its memory themselves.
    pub direct: Result<()>,
}

/// Tries what the software NIC needs.
pub fn probe(config: &Config) -> Probe {
    Probe {
        fabric: Directory::open(&config.fabric).and_then(Fabric::join).map(drop),
        direct: Exports::new().map(drop),
    }
}

/// Checks that the settings suit this host's network, without opening anything on it.
pub fn check_network(config: &Config) -> Result<()> {
    DevicePort::all(config).map(drop)
}

impl SoftDevice {
    /// The handle of the region or window that a key is for, whatever its tag.
    pub fn handle_of(key: adverb_verbs::Key) -> u32 {
        crate::objects::keys::KeyIndex::of(key).0
    }

    /// The device with these settings.
    pub fn new(config: Config) -> Self {
        let transport = if config.link == Link::Iwarp { Transport::Iwarp } else { Transport::Ib };
        let identity =
            Identity { name: config.name(), guid: port::device_guid(config.index), transport };
        Self { config, identity }
    }

    fn board(&self) -> Result<Board> {
        Board::open(&Directory::open(&self.config.fabric)?)
    }
}

impl provider::Device for SoftDevice {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn attributes(&self) -> Result<DeviceAttributes> {
        Ok(limits::device_attributes(&self.config))
    }

    fn port(&self, port: u8) -> Result<PortAttributes> {
        let profile = DevicePort::new(&self.config, port)?;
        // Unless the device is open, nothing else would notice a change.
        profile.interface.inspect(|interface| interface.refresh());
        let mut attributes = profile.attributes();
        if let Some(state) = profile.interface.map(|it| it.state()).filter(|it| !it.is_up()) {
            let physical_state = if state.is_enabled { POLLING } else { DISABLED };
            (attributes.state, attributes.physical_state) = (PortState::Down, physical_state);
        }
        // A port can be described even where the fabric cannot be joined.
        if let Ok(board) = self.board() {
            attributes.qkey_violations = board.totals(profile.id).qkey_violations as u32;
            if board.is_down(profile.id) {
                (attributes.state, attributes.physical_state) = (PortState::Down, DISABLED);
            }
        }
        Ok(attributes)
    }

    fn gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        let profile = DevicePort::new(&self.config, port)?;
        let (index, entries) = (index as usize, profile.gid_table_len());
        if index >= entries {
            let reason = format!("there is no GID index {index}; the port has {entries} GIDs");
            return Err(profile.advise_roce(Error::invalid(reason)));
        }
        Ok(profile.gid(index))
    }

    fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        DevicePort::new(&self.config, port)?;
        ensure!(index == 0, "there is no P_Key index {index}; the port has only index 0");
        Ok(port::PKEY)
    }

    fn counters(&self, port: u8) -> Result<PortCounters> {
        let port = DevicePort::new(&self.config, port)?.id;
        Ok(self.board()?.totals(port))
    }

    fn open(&self) -> Result<Arc<dyn provider::Context>> {
        tally::arrive(&self.config.fabric, Count::Opens);
        Ok(Arc::new(Context::new(OpenDevice::open(&self.config)?)?))
    }

    fn create_cm_channel(&self) -> Result<Arc<dyn cm::Channel>> {
        crate::cm::create_channel(&self.config)
    }
}
