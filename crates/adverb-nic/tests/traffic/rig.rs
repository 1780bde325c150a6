//! Two NICs on a private fabric, and the queue pairs between them.

use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use adverb_nic::{Config, Direct, Link, SoftDevice};
use adverb_sys::mapping::memory_file;
use adverb_verbs::provider::{CompletionQueue, Context, Device, QueuePair};
use adverb_verbs::*;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use tempfile::TempDir;

pub const MEMORY: usize = 4 << 20;
pub const DEPTH: u32 = 64;

/// The way that one-sided requests can take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    Ring,
    Called,
    Mapped,
}

pub const PATHS: [Path; 3] = [Path::Ring, Path::Called, Path::Mapped];

pub struct End {
    pub context: Arc<dyn Context>,
    pub pd: PdId,
    pub sends: Box<dyn CompletionQueue>,
    pub receives: Box<dyn CompletionQueue>,
    pub qp: Box<dyn QueuePair>,
    pub region: Region,
    memory: Memory,
    _fabric: Option<Arc<TempDir>>,
}

/// Dropped after the context that has it registered.
struct Memory(*mut u8);

// SAFETY: it is only copied to and from, as a NIC would.
unsafe impl Sync for Memory {}
// SAFETY: any thread may unmap it.
unsafe impl Send for Memory {}

/// Two ends in RESET, each on a NIC of its own.
pub fn ends(kind: QpType, path: Path) -> (End, End) {
    let fabric = Arc::new(TempDir::new().unwrap());
    // Settings that differ make NICs that differ, though in one process.
    let end = |name| {
        let direct = if path == Path::Ring { Direct::Off } else { Direct::On };
        let config = Config {
            link: Link::Ib,
            fabric: fabric.path().join(name),
            direct,
            ..Config::default()
        };
        End { _fabric: Some(fabric.clone()), ..End::new(config, kind, path) }
    };
    (end("fabric"), end("fabric/../fabric"))
}

pub fn connected(kind: QpType, path: Path) -> (End, End) {
    let (a, b) = ends(kind, path);
    a.connect(kind, &a.attributes(&b));
    b.connect(kind, &b.attributes(&a));
    (a, b)
}

impl End {
    pub fn new(config: Config, kind: QpType, path: Path) -> Self {
        let context = SoftDevice::new(config).open().unwrap();
        let pd = context.alloc_pd().unwrap();
        let [sends, receives] = [(); 2]
            .map(|()| context.create_cq(&CqSpec { capacity: DEPTH, ..CqSpec::default() }).unwrap());
        let spec = qp_spec(kind, pd, &*sends, &*receives);
        let file = Arc::new(memory_file("adverb-test", MEMORY).unwrap());
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let sharing = if path == Path::Mapped { MapFlags::SHARED } else { MapFlags::PRIVATE };
        // SAFETY: the kernel picks an unused address.
        let start =
            unsafe { mmap(ptr::null_mut(), MEMORY, protection, sharing, &file, 0) }.unwrap();
        let address = start.expose_provenance();
        let memory = match path {
            Path::Mapped => adverb_verbs::Memory::Shared { address, file, offset: 0 },
            _ => adverb_verbs::Memory::Host { address },
        };
        let access = Access::LOCAL_WRITE | Access::REMOTE | Access::ZERO_BASED;
        // SAFETY: the mapping outlives the context.
        let region = unsafe {
            context.register(&RegionSpec { pd, memory, length: MEMORY as u64, iova: 0, access })
        }
        .unwrap();
        let qp = context.create_qp(&spec).unwrap();
        Self {
            context,
            pd,
            sends,
            receives,
            qp,
            region,
            memory: Memory(start.cast()),
            _fabric: None,
        }
    }

    pub fn attributes(&self, peer: &Self) -> QpAttributes {
        Self::attributes_toward(peer.qp.number())
    }

    pub fn attributes_toward(peer: QpNumber) -> QpAttributes {
        QpAttributes {
            access: Access::REMOTE,
            port: 1,
            qkey: QKey(7),
            path: AddressVector { port: 1, lid: Lid(1), ..AddressVector::default() },
            peer,
            // Sequence numbers wrap early in each test.
            send_psn: Psn(0xff_fffd),
            recv_psn: Psn(0xff_fffd),
            timeout: 10,
            retry_count: 1,
            rnr_retry: RNR_RETRY_FOREVER,
            initiator_depth: 4,
            responder_resources: 4,
            ..QpAttributes::default()
        }
    }

    pub fn connect(&self, kind: QpType, attributes: &QpAttributes) {
        let states = [QpState::Reset, QpState::Init, QpState::Rtr, QpState::Rts];
        for &[from, state] in states.array_windows() {
            let mask = Transition::between(kind, from, state).unwrap().required | QpMask::STATE;
            self.qp.modify(&QpAttributes { state, ..*attributes }, mask).unwrap();
        }
    }

    pub fn sge(&self, offset: usize, len: usize) -> Sge {
        Sge { address: offset as u64, length: len as u32, key: self.region.lkey }
    }

    pub fn at(&self, offset: usize) -> RemoteAddress {
        RemoteAddress { address: offset as u64, key: self.region.rkey }
    }

    pub fn post(&self, id: u64, operation: Operation, sges: &[Sge]) {
        self.post_request(SendRequest {
            id,
            operation,
            flags: SendFlags::empty(),
            sges,
            destination: Destination::Connected,
        });
    }

    pub fn post_request(&self, request: SendRequest<'_>) {
        assert!(!request.is_inline());
        // SAFETY: it is not inline, and no reference to the region's memory exists.
        unsafe { self.qp.post_send(&[request], Batch::Whole) }.unwrap();
    }

    pub fn post_receive(&self, id: u64, sges: &[Sge]) {
        // SAFETY: no reference to the region's memory exists.
        unsafe { self.qp.post_recv(&[RecvRequest { id, sges }], Batch::Whole) }.unwrap();
    }

    /// Posts a request and returns its status.
    pub fn run(&self, operation: Operation, sges: &[Sge]) -> Status {
        self.post(0, operation, sges);
        next(&*self.sends).status
    }

    pub fn reason(&self) -> String {
        self.qp.failure().unwrap().reason
    }

    /// Where its memory starts in the process.
    #[allow(dead_code, reason = "only the soak needs it")]
    pub fn address(&self) -> usize {
        self.memory.0.addr()
    }

    pub fn store(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= MEMORY);
        // SAFETY: the range is within the mapping.
        unsafe { self.memory.0.add(offset).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    pub fn load(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= MEMORY);
        let mut bytes = vec![0; len];
        // SAFETY: the range is within the mapping.
        unsafe { self.memory.0.add(offset).copy_to(bytes.as_mut_ptr(), len) };
        bytes
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: nothing uses the mapping any more.
        unsafe { munmap(self.0.cast(), MEMORY) }.unwrap();
    }
}

pub fn qp_spec(
    kind: QpType,
    pd: PdId,
    sends: &dyn CompletionQueue,
    receives: &dyn CompletionQueue,
) -> QpSpec {
    let capacities = QpCapacities {
        max_send_wr: DEPTH,
        max_recv_wr: DEPTH,
        max_send_sge: 2,
        max_recv_sge: 2,
        max_inline_data: 256,
    };
    QpSpec {
        token: Token(0),
        kind,
        pd: Some(pd),
        xrcd: None,
        send_cq: Some(sends.id()),
        recv_cq: Some(receives.id()),
        srq: None,
        capacities,
        signal_all: true,
        required: Operations::empty(),
        block_own_multicast: false,
        strip_vlan: false,
        drop_long_datagrams: false,
        dc_key: Default::default(),
        max_tso_header: 0,
    }
}

pub fn poll(cq: &dyn CompletionQueue) -> Option<Completion> {
    let mut found = None;
    cq.poll(1, &mut |completion| found = Some(*completion)).unwrap();
    found
}

pub fn next(cq: &dyn CompletionQueue) -> Completion {
    let start = Instant::now();
    loop {
        if let Some(completion) = poll(cq) {
            return completion;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "no completion came");
    }
}
