//! The command that makes an object, which is undone if the driver cannot finish it.

use adverb_uverbs::abi::{Command, Extensible};
use adverb_uverbs::{Channel, Layout};
use adverb_verbs::Result;
use zerocopy::IntoBytes;

/// An object in the making. A driver adjusts the request, executes it, and maps the queues.
pub struct Creation<'a, C: Command> {
    /// The way to the device.
    pub channel: &'a dyn Channel,
    /// The common part of the command.
    pub request: C,
    /// What only the extended form of the command can carry.
    pub flags: u32,
    created: Option<C::Response>,
}

impl<'a, C: Command> Creation<'a, C> {
    /// Sends the command with the driver's own request, and returns both parts of the answer.
    pub fn execute<R: Layout>(&mut self, driver: &impl Layout) -> Result<(C::Response, R)> {
        let answer = self.channel.call_with(&self.request, driver)?;
        self.created = Some(answer.0);
        Ok(answer)
    }

    /// The same, for a driver's request that names memory.
    ///
    /// # Safety
    ///
    /// As for [`Channel::execute`].
    pub unsafe fn lend<R: Layout>(&mut self, driver: &impl Layout) -> Result<(C::Response, R)> {
        // SAFETY: the caller's promise.
        let answer = unsafe { self.channel.lend(&self.request, driver) }?;
        self.created = Some(answer.0);
        Ok(answer)
    }

    /// The same, in the extended form if there are [`flags`](Self::flags).
    ///
    /// # Safety
    ///
    /// As for [`Channel::execute`].
    pub unsafe fn lend_flagged<R: Layout>(
        &mut self,
        driver: &impl Layout,
    ) -> Result<(C::Response, R)>
    where
        C: Extensible,
    {
        if self.flags == 0 {
            // SAFETY: the caller's promise.
            return unsafe { self.lend(driver) };
        }
        // SAFETY: the caller's promise.
        let (extended, own) =
            unsafe { self.channel.lend(&self.request.extend(self.flags), driver) }?;
        Ok((*self.created.insert(Layout::from_prefix(extended.as_bytes())), own))
    }

    /// Changes what the program is told of the object, where the kernel counts in other units.
    pub fn amend(&mut self, change: impl FnOnce(&mut C::Response)) {
        self.created.as_mut().map(change);
    }

    /// Has a driver `make` an object. If it fails halfway, `undo` gives the command to destroy it.
    pub(super) fn run<T, U: Command>(
        channel: &'a dyn Channel,
        request: C,
        make: impl FnOnce(&mut Self) -> Result<T>,
        undo: impl FnOnce(C::Response) -> U,
    ) -> Result<(C::Response, T)> {
        let mut creation = Self { channel, request, flags: 0, created: None };
        match (make(&mut creation), creation.created) {
            (Ok(object), created) => Ok((created.expect("the driver sent its command"), object)),
            (Err(error), created) => {
                // The first failure is the one to report.
                let _ = created.map(|created| channel.call(&undo(created)));
                Err(error)
            }
        }
    }
}
