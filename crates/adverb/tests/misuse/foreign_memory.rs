//! Memory from elsewhere needs `unsafe`.

use adverb::verbs::{SendRequest, Sge};
use adverb::{Access, Domain, Memory, Rc, Receive, Request};

fn foreign(domain: &Domain, request: SendRequest<'_>, entries: &[Sge]) {
    let _ = domain.register(Memory::Host { address: 4096 }, 8, Access::LOCAL_WRITE);
    let _ = Request::<Rc>::raw(request);
    let _ = Receive::raw(entries);
}

fn main() {}
