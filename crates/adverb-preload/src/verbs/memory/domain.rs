//! Protection, thread, parent and XRC domains.

use std::sync::Arc;

use adverb_abi::verbs::*;
use adverb_verbs::{Error, PdId, Result, XrcdId, XrcdSpec, ensure};

use crate::edge::{Errno, Handle, Released, Shared, descriptor};
use crate::verbs::Context;

/// `struct ibv_pd`: a protection domain, or a parent domain that stands for one.
pub(crate) struct Pd {
    c: Shared<ibv_pd>,
    pub context: Handle<Context>,
    pub id: PdId,
    parents: Parents,
    /// For a parent domain, the domains that it is made of.
    parts: Option<Parts>,
}
child!(Pd: ibv_pd);

/// `struct ibv_td`: the program's promise that one thread at a time uses some queues.
pub(crate) struct Td {
    c: Shared<ibv_td>,
    context: Handle<Context>,
    parents: Parents,
}
child!(Td: ibv_td);

/// `struct ibv_xrcd`.
pub(crate) struct Xrcd {
    c: Shared<ibv_xrcd>,
    context: Handle<Context>,
    pub id: XrcdId,
}
child!(Xrcd: ibv_xrcd);

/// Counts the parent domains that a domain is part of, each of which holds a clone.
#[derive(Clone, Default)]
struct Parents(Arc<()>);

struct Parts {
    _protection: Parents,
    thread: Option<Parents>,
}

impl Pd {
    /// Whether its queues are used by one thread at a time.
    pub fn is_single_threaded(&self) -> bool {
        self.parts.as_ref().is_some_and(|parts| parts.thread.is_some())
    }

    fn create(context: Handle<Context>, id: PdId, parts: Option<Parts>) -> Handle<Self> {
        let c = Shared::new(ibv_pd { context: context.as_ptr(), handle: id.0 });
        Handle::new(Self { c, context, id, parents: Parents::default(), parts })
    }
}

impl Parents {
    fn check_none(&self) -> Result<()> {
        match Arc::strong_count(&self.0) {
            1 => Ok(()),
            _ => Err(Error::busy("a parent domain is still made of it")),
        }
    }
}

entry! {
    fn ibv_alloc_pd(context: Handle<Context>) -> Handle<Pd> {
        Ok(Pd::create(context, context.inner.alloc_pd()?, None))
    }

    /// Its allocators, and its leave to use unprotected memory, are for a driver's DMA buffers. No
    /// device here asks the program for any.
    fn ibv_alloc_parent_domain(
        context: Handle<Context>,
        attr: &ibv_parent_domain_init_attr,
    ) -> Handle<Pd> {
        let known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS
            | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT
            | IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC;
        ensure!(attr.comp_mask & !known == 0, "comp_mask cannot be {:#x}", attr.comp_mask);
        // SAFETY: the program passes its live objects.
        let (pd, td) = unsafe {
            (context.child::<Pd>(attr.pd, "pd")?, context.optional_child::<Td>(attr.td, "td")?)
        };
        let thread = td.map(|td| td.parents.clone());
        Ok(Pd::create(context, pd.id, Some(Parts { _protection: pd.parents.clone(), thread })))
    }

    teardown fn ibv_dealloc_pd(pd: Released<Pd>) -> Errno {
        pd.parents.check_none()?;
        if pd.parts.is_none() {
            pd.context.inner.dealloc_pd(pd.id)?;
        }
        pd.free();
        Ok(())
    }

    fn ibv_alloc_td(context: Handle<Context>, init_attr: &ibv_td_init_attr) -> Handle<Td> {
        ensure!(init_attr.comp_mask == 0, "comp_mask must be 0");
        let c = Shared::new(ibv_td { context: context.as_ptr() });
        Ok(Handle::new(Td { c, context, parents: Parents::default() }))
    }

    teardown fn ibv_dealloc_td(td: Released<Td>) -> Errno {
        td.parents.check_none()?;
        td.free();
        Ok(())
    }

    fn ibv_open_xrcd(context: Handle<Context>, attr: &ibv_xrcd_init_attr) -> Handle<Xrcd> {
        ensure!(
            attr.comp_mask == IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
            "comp_mask must be IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS"
        );
        let id = context.inner.open_xrcd(&XrcdSpec {
            // SAFETY: the program keeps its file descriptor open during the call.
            file: (attr.fd != -1).then(|| unsafe { descriptor(attr.fd) }).transpose()?,
            create: attr.oflags & libc::O_CREAT != 0,
            exclusive: attr.oflags & libc::O_EXCL != 0,
        })?;
        let c = Shared::new(ibv_xrcd { context: context.as_ptr() });
        Ok(Handle::new(Xrcd { c, context, id }))
    }

    teardown fn ibv_close_xrcd(xrcd: Released<Xrcd>) -> Errno {
        xrcd.context.inner.close_xrcd(xrcd.id)?;
        xrcd.free();
        Ok(())
    }
}
