//! The device never fills memory that is only borrowed, nor sends from unregistered memory.

use adverb::{Buffer, Rc, Receive, Remote, Request};

fn requests(buffer: &mut Buffer, bytes: &mut [u8], remote: Remote) {
    let _ = Receive::new(buffer);
    let _ = Request::<Rc>::read(bytes, remote);
    let _ = Request::<Rc>::send(vec![0u8; 4096]);
}

fn main() {}
