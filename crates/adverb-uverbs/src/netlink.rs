//! What only the kernel's RDMA netlink interface tells, from `rdma/rdma_netlink.h`.

use std::collections::HashMap;
use std::iter;

use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use zerocopy::{FromBytes, IntoBytes};

use crate::Layout;

/// The commands of the client that describes devices.
const LIST_DEVICES: u16 = 5 << 10 | 1;
const GET_SYSTEM: u16 = 5 << 10 | 6;
const GET_DEVICE_FILE: u16 = 5 << 10 | 15;

/// The attributes.
const DEVICE_INDEX: u16 = 1;
const DEVICE_NAME: u16 = 2;
const FILE_TYPE: u16 = 69;
const DRIVER_NUMBER: u16 = 73;
const COPIES_ON_FORK: u16 = 93;

layouts! {
    /// Each `length` counts its own header, and not the padding to four bytes.
    MessageHeader[16] { length: u32, kind: u16, flags: u16, sequence: u32, port: u32 }
    AttributeHeader[4] { length: u16, kind: u16 }
}

/// A message's attributes, by their types.
type Attributes = HashMap<u16, Vec<u8>>;

/// The kernel's number for the driver of each device, by the device's name. It is empty before Linux
/// 5.3, and where netlink is forbidden.
pub fn driver_numbers() -> HashMap<String, u32> {
    let driver = |device: Attributes| {
        let question =
            [(DEVICE_INDEX, &device.get(&DEVICE_INDEX)?[..]), (FILE_TYPE, &b"uverbs\0"[..])];
        let file = ask(GET_DEVICE_FILE, 0, &question).ok()?.pop()?;
        let name = String::from_utf8_lossy(device.get(&DEVICE_NAME)?.strip_suffix(&[0])?).into();
        Some((name, u32::from_prefix(file.get(&DRIVER_NUMBER)?)))
    };
    let devices = ask(LIST_DEVICES, libc::NLM_F_DUMP, &[]).unwrap_or_default();
    devices.into_iter().filter_map(driver).collect()
}

/// Whether the kernel gives a forked child its own copy of each pinned page at once. It says so from
/// Linux 5.13.
pub(crate) fn copies_on_fork() -> bool {
    let system = ask(GET_SYSTEM, 0, &[]).unwrap_or_default();
    system.iter().any(|it| it.get(&COPIES_ON_FORK).is_some_and(|value| *value == [1]))
}

fn ask(command: u16, flags: i32, attributes: &[(u16, &[u8])]) -> Result<Vec<Attributes>> {
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::RDMA));
    let socket = net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
    let request = encode(command, libc::NLM_F_REQUEST | flags, attributes);
    net::send(&socket, &request, SendFlags::empty())?;
    let (mut buffer, mut answers) = (vec![0; 32 << 10], Vec::new());
    loop {
        let (length, _) =
            retry_on_intr(|| net::recv(&socket, &mut buffer[..], RecvFlags::empty()))?;
        if decode(&buffer[..length], &mut answers)? || flags & libc::NLM_F_DUMP == 0 {
            return Ok(answers);
        }
    }
}

fn encode(kind: u16, flags: i32, attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let mut body = Vec::new();
    for &(kind, value) in attributes {
        let length = (size_of::<AttributeHeader>() + value.len()) as u16;
        body.extend([AttributeHeader { length, kind }.as_bytes(), value].concat());
        body.resize(body.len().next_multiple_of(4), 0);
    }
    let length = (size_of::<MessageHeader>() + body.len()) as u32;
    let header = MessageHeader { length, kind, flags: flags as u16, sequence: 1, port: 0 };
    [header.as_bytes(), &body].concat()
}

/// Adds the messages of a datagram to `answers`, and returns whether it ends a list.
fn decode(datagram: &[u8], answers: &mut Vec<Attributes>) -> Result<bool> {
    for (header, body) in records(datagram, |header: &MessageHeader| header.length as usize) {
        match i32::from(header.kind) {
            libc::NLMSG_DONE => return Ok(true),
            libc::NLMSG_ERROR => return Err(Errno::PROTO),
            _ => {}
        }
        let attributes = records(body, |header: &AttributeHeader| header.length.into());
        answers.push(attributes.map(|(header, value)| (header.kind, value.into())).collect());
    }
    Ok(false)
}

/// Each header in `bytes`, with what follows it.
fn records<H: FromBytes>(
    mut bytes: &[u8],
    length: fn(&H) -> usize,
) -> impl Iterator<Item = (H, &[u8])> {
    iter::from_fn(move || {
        let (header, _) = H::read_from_prefix(bytes).ok()?;
        let length = length(&header);
        let body = bytes.get(size_of::<H>()..length)?;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((header, body))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_to_its_end() {
        let device = |name: &[u8]| {
            encode(LIST_DEVICES, 0, &[(DEVICE_NAME, name), (DEVICE_INDEX, &[7; 4][..])])
        };
        let datagram = [device(b"rxe0\0"), device(b"mlx5_10\0")].concat();
        let mut answers = Vec::new();
        assert_eq!(decode(&datagram, &mut answers), Ok(false));
        assert_eq!(decode(&encode(libc::NLMSG_DONE as u16, 0, &[]), &mut answers), Ok(true));
        assert_eq!(answers[0][&DEVICE_NAME], b"rxe0\0");
        assert_eq!((answers.len(), &answers[1][&DEVICE_INDEX][..]), (2, &[7; 4][..]));
        assert!(decode(&encode(libc::NLMSG_ERROR as u16, 0, &[]), &mut answers).is_err());
    }
}
