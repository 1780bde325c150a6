//! Devices: their list, what they say about themselves, and paths from their ports.

mod address;
mod attributes;
mod files;
mod port;
mod rate;

use std::ffi::{c_char, c_int};
use std::sync::{Arc, OnceLock};

pub(crate) use address::*;
use adverb_abi::verbs::*;
use adverb_verbs::{Transport, provider};
pub(crate) use attributes::*;
pub(crate) use port::*;

use crate::devices;
use crate::edge::{Handle, Object, Out, Shared, allocated_list};

/// `struct ibv_device`. It lives as long as the process.
#[repr(C)]
pub(crate) struct Device {
    c: Shared<ibv_device>,
    pub inner: &'static Arc<dyn provider::Device>,
}

// SAFETY: `c` comes first.
unsafe impl Object for Device {
    type C = ibv_device;
}

impl Device {
    fn new((index, inner): (usize, &'static Arc<dyn provider::Device>)) -> Self {
        let identity = inner.identity();
        let c = ibv_device {
            node_type: match identity.transport {
                Transport::Ib => IBV_NODE_CA,
                Transport::Iwarp => IBV_NODE_RNIC,
                Transport::Unspecified => IBV_NODE_UNSPECIFIED,
            },
            transport_type: identity.transport as c_int,
            name: text(&identity.name),
            dev_name: text(&format!("uverbs{index}")),
            dev_path: text(&format!("/sys/class/infiniband_verbs/uverbs{index}")),
            ibdev_path: text(&format!("/sys/class/infiniband/{}", identity.name)),
            ..Default::default()
        };
        Self { c: Shared::new(c), inner }
    }
}

entry! {
    fn ibv_get_device_list(num_devices: Option<Out<c_int>>) -> *mut *mut ibv_device {
        static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();
        let found = devices::list();
        if let Some(count) = num_devices {
            count.write(found.as_ref().map_or(0, |found| found.len() as c_int));
        }
        let found = found?;
        let devices = DEVICES.get_or_init(|| found.iter().enumerate().map(Device::new).collect());
        allocated_list(devices.iter().map(|device| device.c.as_ptr()))
    }

    fn ibv_free_device_list(list: *mut *mut ibv_device) {
        // SAFETY: it came from `malloc`.
        unsafe { libc::free(list.cast()) };
        Ok(())
    }

    fn ibv_get_device_name(device: Handle<Device>) -> *const c_char {
        // SAFETY: this only takes a field's address.
        Ok(unsafe { &raw const (*device.as_ptr()).name }.cast())
    }

    fn ibv_get_device_guid(device: Handle<Device>) -> u64 {
        Ok(device.inner.identity().guid.to_be())
    }
}

/// A count as the `int` that C holds it in.
pub(crate) fn saturated(count: u32) -> c_int {
    count.try_into().unwrap_or(c_int::MAX)
}

/// As much of `string` as fits before a final NUL.
fn text<const N: usize>(string: &str) -> [c_char; N] {
    let mut array = [0; N];
    for (place, byte) in array[..N - 1].iter_mut().zip(string.bytes()) {
        *place = byte as c_char;
    }
    array
}
