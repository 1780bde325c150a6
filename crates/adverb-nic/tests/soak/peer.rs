//! The other process of one round.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path as FilePath;
use std::process::{Child, Command, Stdio, abort};
use std::{env, io, thread};

use adverb_nic::{Config, Direct};
use adverb_verbs::*;
use rustix::param::page_size;

use crate::releases::Releases;
use crate::rig::*;
use crate::site::{DISTANCES, Distance, Site};
use crate::steps::{Model, REACH};

const VARIABLE: &str = "ADVERB_SOAK_PEER";

/// What a peer is told to do next.
#[derive(Clone, Copy, Debug)]
pub enum Order {
    /// Make a child, which outlives it.
    Fork,
    /// Release some more of its registered memory.
    Release,
    /// Become another program.
    Exec,
}

pub struct Peer {
    pub process: Child,
    socket: UnixStream,
    pub key: Key,
}

fn open(site: Site, directory: &FilePath, path: Path) -> End {
    let direct = if path == Path::Ring { Direct::Off } else { Direct::Auto };
    End::new(Config { direct, ..site.config(directory) }, QpType::Rc, path)
}

/// Swaps numbers with the other process, connects, and returns its key.
fn connect(end: &End, [here, there]: [Site; 2], mut socket: &UnixStream) -> Key {
    let (ours, mut theirs) =
        ([end.qp.number().0, end.region.rkey.0].map(u32::to_ne_bytes), [[0; 4]; 2]);
    socket.write_all(ours.as_flattened()).unwrap();
    socket.read_exact(theirs.as_flattened_mut()).unwrap();
    let [number, key] = theirs.map(u32::from_ne_bytes);
    let (port, path) = (here.port, here.path_to(there));
    let usual = End::attributes_toward(QpNumber(number));
    // The other may be slow to reach RTR.
    end.connect(QpType::Rc, &QpAttributes { timeout: 0, port, path, ..usual });
    Key(key)
}

impl Peer {
    /// Starts one whose ways depend on `style`, and returns an end that is connected to it.
    pub fn start(directory: &FilePath, distance: Distance, style: usize) -> (Self, End) {
        let (socket, theirs) = UnixStream::pair().unwrap();
        let sites = Site::pair(distance, style);
        let setting = format!("{} {style} {}", distance as usize, directory.display());
        let mut command = sites[1].command();
        command.arg("--nocapture").env(VARIABLE, setting);
        let process = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn().unwrap();
        drop(command);
        let end = open(sites[0], directory, Path::Called);
        let key = connect(&end, sites, &socket);
        assert_eq!(end.run(Operation::Send, &[]), Status::Success);
        // Between hosts, a peer that is stopped or waits for a core acknowledges nothing.
        let timeout = if distance == Distance::Hosts { 18 } else { 8 };
        let brief = QpAttributes { state: QpState::Sqd, timeout, ..QpAttributes::default() };
        end.qp.modify(&brief, QpMask::STATE).unwrap();
        end.qp.modify(&brief, QpMask::TIMEOUT).unwrap();
        end.qp.modify(&QpAttributes { state: QpState::Rts, ..brief }, QpMask::STATE).unwrap();
        (Self { process, socket, key }, end)
    }

    pub fn order(&self, order: Order) {
        (&self.socket).write_all(&[order as u8]).unwrap();
    }
}

/// If this process is a peer, it serves until it is killed.
pub fn serve_if_asked() {
    let Ok(setting) = env::var(VARIABLE) else { return };
    let words = Vec::from_iter(setting.splitn(3, ' '));
    let [distance, style]: [usize; 2] = [words[0], words[1]].map(|word| word.parse().unwrap());
    let [there, here] = Site::pair(DISTANCES[distance], style);
    if style % 5 == 4 {
        forbid_process_vm_calls();
    }
    let mut socket =
        UnixStream::from(std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned().unwrap());
    let end = open(here, words[2].as_ref(), PATHS[style % 3]);
    end.store(0, &Model::new().far);
    connect(&end, [here, there], &socket);
    thread::scope(|scope| {
        scope.spawn(|| receive(&end, style.is_multiple_of(2)));
        let memory = end.address()..end.address() + REACH.next_multiple_of(page_size());
        let (mut order, mut releases) = ([0], Releases::new(memory, style as u64));
        while socket.read_exact(&mut order).is_ok() {
            if order == [Order::Exec as u8] {
                panic!("{}", Command::new("cat").exec());
            }
            if order == [Order::Release as u8] {
                // The other thread would outlast a panic.
                catch_unwind(AssertUnwindSafe(|| releases.go_on())).unwrap_or_else(|_| abort());
                continue;
            }
            // SAFETY: the child only waits, and then exits.
            unsafe {
                if libc::fork() == 0 {
                    let mut hang_up = libc::pollfd { fd: 0, events: 0, revents: 0 };
                    libc::_exit(libc::poll(&raw mut hang_up, 1, -1));
                }
            }
        }
        std::process::exit(1)
    });
}

/// Keeps a few receives posted. One that `dawdles` leaves most of the work to its service thread.
fn receive(end: &End, dawdles: bool) {
    const POSTED: u64 = 8;
    (0..POSTED).for_each(|id| end.post_receive(id, &[end.sge(0, REACH)]));
    for id in 0.. {
        let completion = loop {
            match poll(&*end.receives) {
                Some(completion) => break completion,
                None if dawdles => thread::sleep(std::time::Duration::from_micros(200)),
                None => {}
            }
        };
        if (completion.id, completion.status) != (id, Status::Success) {
            eprintln!("receive {id} completed as {completion:?}");
            abort();
        }
        end.post_receive(id + POSTED, &[end.sge(0, REACH)]);
    }
}

/// As some container runtimes do.
fn forbid_process_vm_calls() {
    let step = |code: u32, skip, k| libc::sock_filter { code: code as u16, jt: skip, jf: 0, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 2, libc::SYS_process_vm_readv as u32),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_process_vm_writev as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel only reads the program.
    let result =
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
    assert_eq!(result, 0);
}
