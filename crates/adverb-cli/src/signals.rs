//! Waiting for a child while passing signals on to it, and then ending as it did.

use std::mem::MaybeUninit;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::ptr;

use anyhow::Result;
use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int};
use rustix::process::{DumpableBehavior, Pid, WaitOptions, set_dumpable_behavior, wait};

/// The signals that the child gets when they are sent to this process.
const PASSED_ON: [c_int; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

/// Whether a signal with this `si_code` was sent by a process. The terminal's come from the kernel,
/// and reach the child by themselves.
pub fn is_from_a_process(code: c_int) -> bool {
    code != libc::SI_KERNEL
}

/// `SIGCHLD` and the signals that are passed on, blocked so that they can be waited for.
#[derive(Clone, Copy)]
pub struct Signals {
    blocked: libc::sigset_t,
    former_mask: libc::sigset_t,
    former_child_action: libc::sighandler_t,
}

impl Signals {
    /// Blocks them. This process must have only one thread.
    pub fn block() -> Self {
        // SAFETY: each set is filled before it is read, and no handler is installed.
        unsafe {
            let (mut blocked, mut former) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
            libc::sigemptyset(blocked.as_mut_ptr());
            for signal in PASSED_ON.into_iter().chain([SIGCHLD]) {
                libc::sigaddset(blocked.as_mut_ptr(), signal);
            }
            libc::sigprocmask(libc::SIG_BLOCK, blocked.as_ptr(), former.as_mut_ptr());
            Self {
                blocked: blocked.assume_init(),
                former_mask: former.assume_init(),
                // While it is ignored, children leave no status.
                former_child_action: libc::signal(SIGCHLD, libc::SIG_DFL),
            }
        }
    }

    /// Puts them back as they were. It is safe between `fork` and `exec`.
    pub fn restore(&self) {
        // SAFETY: both are as this process had them.
        unsafe {
            libc::signal(SIGCHLD, self.former_child_action);
            libc::sigprocmask(libc::SIG_SETMASK, &self.former_mask, ptr::null_mut());
        }
    }

    /// Reaps children until `child` ends. Meanwhile it gets each signal whose `si_code` is `wanted`.
    pub fn relay_until_exit(&self, child: Pid, wanted: fn(c_int) -> bool) -> Result<ExitStatus> {
        loop {
            while let Some((ended, status)) = wait(WaitOptions::NOHANG)? {
                if ended == child {
                    return Ok(ExitStatus::from_raw(status.as_raw()));
                }
            }
            // SAFETY: zeros are a valid `siginfo_t`, and the value that is queued is never read.
            unsafe {
                let mut info = MaybeUninit::<libc::siginfo_t>::zeroed().assume_init();
                let signal = libc::sigwaitinfo(&self.blocked, &mut info);
                if PASSED_ON.contains(&signal) && wanted(info.si_code) {
                    let value = libc::sigval { sival_ptr: ptr::null_mut() };
                    libc::sigqueue(child.as_raw_nonzero().get(), signal, value);
                }
            }
        }
    }

    /// Dies of the signal in `status`, or else returns its code.
    pub fn end_with(&self, status: ExitStatus) -> ExitCode {
        let Some(signal) = status.signal() else {
            return status.code().map_or(ExitCode::FAILURE, |code| (code as u8).into());
        };
        // A core of this process would replace the command's.
        let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        // SAFETY: it installs no handler.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
        self.restore();
        (128 + signal as u8).into()
    }
}
