//! The methods for UARs and DEVX, from `rdma/mlx5_user_ioctl_cmds.h`.
//!
//! An `input` and an `output` are the mailboxes of a firmware command.

use adverb_uverbs::method::DRIVERS_OWN as OWN;
use adverb_uverbs::methods;

const DEVX: u16 = OWN;
const OBJECT: u16 = OWN + 1;
const UMEM: u16 = OWN + 2;
const ANSWER_CHANNEL: u16 = OWN + 4;
const EVENT_CHANNEL: u16 = OWN + 5;
const UAR: u16 = OWN + 8;

/// In [`AllocUar::kind`]: its page combines writes.
pub const BLUE_FLAME: u64 = 0;
/// Its page is not cached.
pub const UNCACHED: u64 = 1;
/// In [`CreateEventChannel::flags`]: an event is only its cookie.
pub const OMITS_DATA: u32 = 1 << 0;

methods! {
    /// `key` is its offset in the device file, and `page` the firmware's number for it.
    AllocUar = (UAR, OWN), OWN, "allocating a UAR" {
        Made handle: u32, Given kind: u64, Answer key: u64, Answer length: u32, Answer page: u32,
    }
    FreeUar = (UAR, OWN + 1), OWN, "freeing a UAR" { Named handle: u32 }

    RegisterUmem = (UMEM, OWN), OWN, "registering a umem" {
        Made handle: u32, Given address: u64, Given length: u64, Given access: Option<u32>,
        Answer id: u32, Given page_sizes: Option<u64>, Named dma_buf: Option<i32>,
    }
    DeregisterUmem = (UMEM, OWN + 1), OWN, "deregistering a umem" { Named handle: u32 }

    General = (DEVX, OWN), OWN, "giving a command" { Given input: Vec<u8>, Answer output: Vec<u8> }
    QueryEqn = (DEVX, OWN + 2), OWN, "finding an EQ" { Given vector: u32, Answer number: u32 }
    /// `events` is a list of 16-bit types. They go to the `counter`, an eventfd, if there is one.
    Subscribe = (DEVX, OWN + 3), OWN, "subscribing to events" {
        Named channel: i32, Named object: Option<u32>, Given events: Vec<u8>,
        Given counter: Option<i32>, Given cookie: Option<u64>,
    }

    CreateObject = (OBJECT, OWN), OWN, "creating an object" {
        Made handle: u32, Given input: Vec<u8>, Answer output: Vec<u8>,
    }
    DestroyObject = (OBJECT, OWN + 1), OWN, "destroying an object" { Named handle: u32 }
    /// The handle may be that of an object of verbs too, as may a query's.
    ModifyObject = (OBJECT, OWN + 2), OWN, "modifying an object" {
        Named handle: u32, Given input: Vec<u8>, Answer output: Vec<u8>,
    }
    QueryObject = (OBJECT, OWN + 3), OWN, "querying an object" {
        Named handle: u32, Given input: Vec<u8>, Answer output: Vec<u8>,
    }
    /// The `id` and then `length` bytes of output are read from the `channel`.
    QueryLater = (OBJECT, OWN + 4), OWN, "querying an object" {
        Named handle: u32, Given input: Vec<u8>, Named channel: i32, Given id: u64, Given length: u64,
    }

    CreateAnswerChannel = (ANSWER_CHANNEL, OWN), OWN, "creating a channel" { Made file: i32 }
    CreateEventChannel = (EVENT_CHANNEL, OWN), OWN, "creating an event channel" {
        Made file: i32, Given flags: u32,
    }
}
