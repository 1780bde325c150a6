//! This process as a member of a fabric: its links, its devices, and the thread that serves them.

mod inspection;
mod interfaces;
mod service;

use std::any::Any;
use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use adverb_sys::fork::{Generation, without_forks};
use adverb_sys::worker::Worker;
use adverb_verbs::{Error, QpNumber, Result};

use self::interfaces::InterfaceWatcher;
use crate::Config;
use crate::device::Device;
use crate::fabric::{Directory, Fabric, NodeId};
use crate::host::{Realm, routing};
use crate::links::Links;
use crate::net::Notice;
use crate::port::{DevicePort, PortId};

static RUNTIMES: Mutex<Vec<(Config, Generation, Weak<Runtime>)>> = Mutex::new(Vec::new());

/// A process has one for all its devices on a fabric. It ends when the last of them is closed.
struct Runtime {
    core: Arc<Core>,
    generation: Generation,
    service: Option<Worker>,
}

/// What the service thread shares with the program's.
struct Core {
    links: Arc<Links>,
    devices: Mutex<Vec<Arc<Device>>>,
    interfaces: Mutex<InterfaceWatcher>,
    recipient: OnceLock<Arc<dyn Recipient>>,
    stopping: AtomicBool,
}

/// The connection manager. It is called on the service thread, with no lock held.
pub trait Recipient: Any + Send + Sync {
    /// All that `from` put in its rings before it sent these bytes has arrived.
    fn receive(&self, from: NodeId, bytes: &[u8]);

    /// Something has come to a port from another host.
    fn receive_remote(&self, port: PortId, notice: Notice);

    /// The first of these iWARP QPs, which was connected to the second, has failed or been reset.
    fn qp_stopped(&self, qps: [QpNumber; 2]);

    /// A process that it had a link to has gone. That process's messages have been delivered.
    fn departed(&self, node: NodeId);

    /// The processes whose departure it must hear of.
    fn peers(&self) -> Vec<NodeId>;

    /// Every context that this process has open on the device with this index has failed.
    fn device_failed(&self, index: u8);
}

/// A device, and a share in the runtime that serves it.
#[derive(Clone)]
pub struct OpenDevice {
    device: Arc<Device>,
    generation: Generation,
    runtime: Arc<Runtime>,
}

impl OpenDevice {
    pub fn open(config: &Config) -> Result<Self> {
        // Bad settings are refused before anything is made for them.
        DevicePort::all(config)?;
        let runtime = Runtime::join(config)?;
        Ok(Self { device: runtime.core.device(config)?, generation: runtime.generation, runtime })
    }

    /// Fails in a forked child, where the device is still the parent's.
    #[inline]
    pub fn get(&self) -> Result<&Arc<Device>> {
        self.generation.check().map(|()| &self.device)
    }

    /// Runs a verb that destroys something. In a forked child that is the parent's, and stays.
    pub fn destroy<T: Default>(&self, verb: impl FnOnce(&Device) -> Result<T>) -> Result<T> {
        self.get().map_or_else(|_| Ok(T::default()), |device| verb(device))
    }

    /// This process's recipient, which is made on first use and lives as long as the runtime.
    pub fn recipient<R: Recipient>(&self, make: impl FnOnce() -> Arc<R>) -> Arc<R> {
        let recipient: Arc<dyn Any + Send + Sync> = self.runtime.core.recipient(|| make()).clone();
        recipient.downcast().expect("there is one kind of recipient")
    }
}

/// Ends direct access to and from each peer whose privileges this thread no longer shares. On return,
/// this process has no descriptor or mapping of that peer's memory.
pub fn heed_privileges() {
    let runtimes = without_forks(|| {
        let all = RUNTIMES.lock().unwrap_or_else(PoisonError::into_inner);
        let own = all.iter().filter(|(_, made, _)| !made.is_inherited());
        Vec::from_iter(own.filter_map(|(.., runtime)| runtime.upgrade()))
    });
    for Runtime { core, .. } in runtimes.iter().map(Arc::as_ref) {
        let realm = Realm::current();
        for device in core.devices() {
            device.each_transport(|host| routing::confine(host, realm));
        }
    }
}

impl Runtime {
    fn join(config: &Config) -> Result<Arc<Self>> {
        let generation = Generation::current();
        let find_or_add = |new: Option<&Arc<Self>>| {
            without_forks(|| {
                let mut all = RUNTIMES.lock().unwrap_or_else(PoisonError::into_inner);
                all.retain(|(_, made, runtime)| *made == generation && runtime.strong_count() != 0);
                all.extend(new.map(|new| (config.clone(), generation, Arc::downgrade(new))));
                let mut fitting = all.iter().filter(|(other, ..)| other.has_network_of(config));
                fitting.find_map(|(.., runtime)| runtime.upgrade())
            })
        };
        if let Some(runtime) = find_or_add(None) {
            return Ok(runtime);
        }
        // Of two threads that both get here, the later finds the earlier's, and drops its own.
        let new = Arc::new(Self::start(config, generation)?);
        Ok(find_or_add(Some(&new)).unwrap_or(new))
    }

    fn start(config: &Config, generation: Generation) -> Result<Self> {
        crate::limits::read_timeout_floor();
        let failed = |error| Error::system("starting the NIC's service thread", error);
        let links = Links::new(Fabric::join(Directory::open(&config.fabric)?)?).map_err(failed)?;
        let (devices, interfaces, recipient, stopping) = Default::default();
        let core =
            Arc::new(Core { links: Arc::new(links), devices, interfaces, recipient, stopping });
        let (served, links) = (core.clone(), core.links.clone());
        let serve = move || served.links.fabric.seat().lifeline.hold(|| service::run(&served));
        let service =
            Worker::start("adverb-nic", move || links.poller().wake(), serve).map_err(failed)?;
        Ok(Self { core, generation, service: Some(service) })
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let Some(service) = self.service.take() else { return };
        if self.generation.is_inherited() {
            // The thread is not in this process. Its share of the core keeps that from being dropped.
            return std::mem::forget(service);
        }
        self.core.stopping.store(true, Ordering::Release);
        self.core.links.poller().wake();
        service.join();
    }
}

impl Core {
    /// The device with these settings, which is made now if need be.
    fn device(&self, config: &Config) -> Result<Arc<Device>> {
        let mut devices = self.lock_devices();
        if let Some(device) = devices.iter().find(|device| device.config == *config) {
            return Ok(device.clone());
        }
        let device = Arc::new(Device::new(config.clone(), self.links.clone())?);
        for port in DevicePort::all(config)? {
            let watched = self.lock_interfaces().add(&device, port, self.links.poller());
            watched.map_err(|error| Error::system("watching the network's interfaces", error))?;
            if port.has_host_addresses() {
                self.publish_addresses();
            }
        }
        devices.push(device.clone());
        Ok(device)
    }

    /// Once there is one, other network namespaces are kept told of this one's addresses.
    fn recipient(&self, make: impl FnOnce() -> Arc<dyn Recipient>) -> &Arc<dyn Recipient> {
        if self.recipient.get().is_none() && self.recipient.set(make()).is_ok() {
            // A sandbox may forbid netlink. Programs in one namespace do not need it.
            let _ = self.lock_interfaces().start(self.links.poller());
            self.publish_addresses();
        }
        self.recipient.wait()
    }

    fn heed_interfaces(&self) {
        self.lock_interfaces().heed();
        if self.recipient.get().is_some() {
            self.publish_addresses();
        }
    }

    fn publish_addresses(&self) {
        // The lock keeps an older list from replacing a newer.
        let _watcher = self.lock_interfaces();
        if let Err(error) = self.links.fabric.publish_addresses() {
            log::info!("other network namespaces will not find this one's addresses: {error}");
        }
    }

    fn devices(&self) -> Vec<Arc<Device>> {
        self.lock_devices().clone()
    }

    /// The processes that it needs its links to.
    fn nodes_in_use(&self) -> HashSet<NodeId> {
        let mut nodes =
            HashSet::from_iter(self.recipient.get().into_iter().flat_map(|cm| cm.peers()));
        for device in self.devices() {
            device.each_transport(|host| routing::list_nodes_in_use(host, &mut nodes));
        }
        nodes
    }

    fn lock_interfaces(&self) -> MutexGuard<'_, InterfaceWatcher> {
        self.interfaces.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock_devices(&self) -> MutexGuard<'_, Vec<Arc<Device>>> {
        self.devices.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
