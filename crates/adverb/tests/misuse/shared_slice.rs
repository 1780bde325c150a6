//! Memory that a peer can write is never a slice.

use adverb::SharedMemory;

fn slice(memory: &SharedMemory) -> &[u8] {
    memory
}

fn main() {}
