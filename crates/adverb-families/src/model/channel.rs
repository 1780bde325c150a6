//! A model as the other end of a driver's channel.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd};
use std::sync::Arc;

use adverb_sys::descriptor::KeptFd;
use adverb_sys::fork::Generation;
use adverb_sys::lock::Lock;
use adverb_sys::worker::Worker;
use adverb_uverbs::abi::{self, Command};
use adverb_uverbs::method::{
    self, Advise, DestroyRegion, Invocation, Method, QueryGid, QueryGidTable, RegisterDeviceMemory,
    RegisterDmaBuf,
};
use adverb_uverbs::{Call, Channel, Queue, readiness};
use adverb_verbs::provider::{CompletionChannel, Context, Device};
use adverb_verbs::{Error, Notify, RegionId, Result, Status, Transport, ensure};
use slab::Slab;

use super::commands::{Commands, answer};
use super::gids;
use super::interrupts::{self, EventFiles, Next, Waker};
use super::machine::Machine;
use super::regions::Regions;
use super::targets::Targets;
use super::watch::Watch;
use super::{Backend, DeviceMemory, Hardware, ModelDevice, OwnQueues, memory};
use crate::driver::{Directory, Driver};

/// One open device file of the family `H`.
pub(super) struct Model<H: Hardware> {
    device: ModelDevice<H>,
    file: Arc<KeptFd>,
    /// It exists from the command that creates the context until the file is closed.
    machine: Arc<Lock<Option<Machine<H>>>>,
    thread: Lock<Option<(Arc<Waker>, Worker)>>,
    generation: Generation,
}

impl<H: Hardware> Model<H> {
    pub(super) fn new(device: ModelDevice<H>) -> Result<Self> {
        let (file, generation) = (memory::create_file()?, Generation::current());
        Ok(Self { device, file, machine: Arc::default(), thread: Lock::default(), generation })
    }

    /// Does nothing once the file is closed, or in a forked child.
    #[inline]
    fn with_machine(&self, act: impl FnOnce(&mut Machine<H>)) {
        if !self.generation.is_inherited()
            && let Some(machine) = &mut *self.machine.lock()
        {
            act(machine);
        }
    }

    fn create_context(&self, call: &mut Call<'_>) -> Result<abi::ContextCreated> {
        let mut machine = self.machine.lock();
        ensure!(machine.is_none(), "the device file has a context already");
        let limits = self.device.attributes()?;
        let completion_vectors = limits.completion_vectors;
        let mut memory = DeviceMemory::new(self.file.clone());
        let address = self.device.gid(1, 0)?.map(|entry| entry.gid).unwrap_or_default();
        let nic = self.device.nic().open()?;
        let backend = Backend {
            nic: nic.clone(),
            ports: limits.ports,
            port: self.device.port(1)?,
            address,
            is_networked: self.device.is_networked,
        };
        let mut hardware = H::open(backend, &mut memory, call)?;
        hardware.tick(&*nic);
        let (wake, waker) =
            (Arc::<dyn CompletionChannel>::from(nic.create_channel()?), Waker::new()?);
        let (event_files, events) = EventFiles::new(waker.clone())?;
        wake.seam().inspect(|wake| wake.stand_for(event_files.channel_counter()));
        let shared = self.machine.clone();
        let serve = move || shared.lock().as_mut().map_or(Next::Stop, Machine::serve);
        *self.thread.lock() =
            Some((waker.clone(), interrupts::start(nic.clone(), wake.clone(), waker, serve)?));

        *machine = Some(Machine {
            hardware,
            pds: 0,
            qps: Slab::new(),
            cqs: Slab::new(),
            srqs: Slab::new(),
            targets: Targets::default(),
            table_sizes: Default::default(),
            unannounced: Vec::new(),
            numbers: Directory::new(),
            watch: Watch::default(),
            regions: Regions::new(nic.clone()),
            limits,
            memory,
            event_files,
            wake,
            was_armed: false,
            nic,
        });
        Ok(abi::ContextCreated { async_fd: events.into_raw_fd(), completion_vectors })
    }

    fn describe(&self, call: &mut Call<'_>) -> Result<abi::DeviceEx> {
        let mut device = abi::DeviceEx::from(&self.device.attributes()?);
        device.base.firmware = H::firmware();
        H::describe(&device, call);
        // The driver's part follows however much of the common part the library has room for.
        Ok(abi::DeviceEx { length: device.length.min(call.response.len() as u32), ..device })
    }
}

impl<H: Hardware> AsFd for Model<H> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl<H: Hardware> Channel for Model<H> {
    unsafe fn execute(&self, call: &mut Call<'_>) -> Result<()> {
        self.generation.check()?;
        match call.number {
            abi::GetContext::NUMBER => {
                answer(call, |abi::GetContext {}, call| self.create_context(call))
            }
            abi::QueryDevice::NUMBER => {
                answer(call, |abi::QueryDevice {}, call| Ok(self.describe(call)?.base))
            }
            abi::QueryDeviceEx::NUMBER => {
                answer(call, |_: abi::QueryDeviceEx, call| self.describe(call))
            }
            abi::QueryPort::NUMBER => {
                answer(call, |query: abi::QueryPort, _| Ok((&self.device.port(query.port)?).into()))
            }
            _ => match &mut *self.machine.lock() {
                // SAFETY: the caller's promise.
                Some(machine) => unsafe { Commands(machine).execute(call) },
                None => Err(Error::invalid("the context is closed")),
            },
        }
    }

    unsafe fn invoke(&self, invocation: &mut Invocation<'_>) -> Result<()> {
        self.generation.check()?;
        match invocation.numbers() {
            QueryGid::NUMBERS => return invocation.answer(|it| gids::query(&self.device, it)),
            QueryGidTable::NUMBERS => return invocation.answer(|it| gids::list(&self.device, it)),
            _ => {}
        }
        let mut machine = self.machine.lock();
        let is_own = H::Driver::NUMBER == Some(invocation.driver());
        let machine = machine.as_mut().filter(|_| is_own).ok_or_else(method::unknown)?;
        match invocation.numbers() {
            // Stock drivers deregister as they fail, and a refusal would replace their errno.
            DestroyRegion::NUMBERS => invocation.answer(|method: &mut DestroyRegion| {
                machine.process(Queue::Any);
                machine.regions.deregister(&mut machine.hardware, RegionId(method.handle))
            }),
            RegisterDeviceMemory::NUMBERS => invocation.answer(|method| {
                machine.regions.register_device_memory(&mut machine.hardware, method)
            }),
            Advise::NUMBERS if machine.limits.on_demand.is_some() => {
                invocation.answer(|method| machine.regions.advise(method))
            }
            RegisterDmaBuf::NUMBERS => {
                // SAFETY: the caller's promise.
                invocation.answer(|method| unsafe {
                    machine.regions.register_dma_buf(&mut machine.hardware, method)
                })
            }
            _ => H::invoke(&mut OwnQueues { machine, device: &self.device }, invocation),
        }
    }

    fn is_iwarp(&self) -> bool {
        H::NAMEPLATE.transport == Transport::Iwarp
    }

    fn is_model(&self) -> bool {
        true
    }

    fn kernel_verbs(&self) -> Option<Arc<dyn Context>> {
        self.generation.check().ok()?;
        self.machine.lock().as_ref().map(|machine| machine.nic.clone())
    }

    fn process(&self, queue: Queue) {
        self.with_machine(|machine| machine.process(queue));
    }

    fn arm_by(&self, cq: u32, notify: Notify, ring: &mut dyn FnMut() -> bool) {
        let mut before = None;
        self.with_machine(|machine| before = machine.cqs.get(cq as usize).map(|cq| cq.armings));
        if ring()
            && let Some(before) = before
        {
            self.with_machine(|machine| machine.confirm_arming(cq, notify, before));
        }
    }

    /// That spares an event the waking of two threads, besides this one.
    fn busy_wait(&self, events: BorrowedFd<'_>) -> Option<u64> {
        self.generation.check().ok()?;
        let (wake, mut token) = (self.machine.lock().as_ref()?.wake.clone(), None);
        wake.seam()?.busy_wait(&mut || {
            token = self.machine.lock().as_mut().and_then(|it| it.take_event(events.as_raw_fd()));
            token.is_some() || !readiness(events).is_empty()
        });
        token
    }

    fn watch(&self, queue: Queue) {
        self.with_machine(|machine| machine.watch(queue));
    }

    fn expect_failure(&self, qp: u32, status: Status) {
        self.with_machine(|machine| machine.qps[qp as usize].failures.push_back(status));
    }

    fn close(&self) {
        // A child has neither the thread nor the right to its parent's objects.
        if self.generation.is_inherited() {
            return std::mem::forget((
                self.machine.clone(),
                self.thread.try_lock().map(|mut thread| thread.take()),
            ));
        }
        let machine = self.machine.lock().take();
        let thread = self.thread.lock().take();
        if let Some((waker, thread)) = thread {
            waker.ring();
            thread.join();
        }
        drop(machine);
    }
}

impl<H: Hardware> Drop for Model<H> {
    fn drop(&mut self) {
        self.close();
    }
}
