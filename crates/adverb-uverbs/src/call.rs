//! One command in flight, and its framing as a `write` to a device file.

use std::{ptr, slice};

use adverb_verbs::{Error, Memory, Result, ensure};
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::{self, Command, EXTENDED};
use crate::method::CarryCommand;
use crate::{Layout, copy_prefix};

/// A command, with room for its answer. Each has a common part and a part for the driver.
#[derive(Debug, Default)]
pub struct Call<'a> {
    /// The command's number.
    pub number: u32,
    /// The common part of the request.
    pub request: &'a [u8],
    /// The driver's part of the request.
    pub driver_request: &'a [u8],
    /// The common part of the response.
    pub response: &'a mut [u8],
    /// The driver's part of the response.
    pub driver_response: &'a mut [u8],
    /// What a registration's memory is. Only a model is told: Linux finds the pages itself.
    pub memory: Option<&'a Memory>,
}

layouts! {
    /// It counts 4-byte words of everything, or 8-byte words of an extended command's common parts.
    Header[8] { number: u32, request_words: u16, response_words: u16 }
    /// It counts 8-byte words of the driver's parts.
    ExtendedHeader[16] { response: u64, request_words: u16, response_words: u16, reserved: u32 }
}

/// Room for both parts of any response.
const MAX_ANSWER: usize = 512;

impl<'a> Call<'a> {
    /// Reads what a library wrote to a device file.
    ///
    /// # Safety
    ///
    /// The response address in `frame` must be writable for the length that `frame` gives, and
    /// otherwise unused for `'a`.
    pub unsafe fn unframe(frame: &'a [u8]) -> Result<Self> {
        let (header, body) = split::<Header>(frame)?;
        let (request_words, response_words) =
            (usize::from(header.request_words), usize::from(header.response_words));
        let (address, body, common, room) = if header.number & EXTENDED != 0 {
            let (driver, body) = split::<ExtendedHeader>(body)?;
            let words = request_words + usize::from(driver.request_words);
            ensure!(8 * words == body.len(), "a command's header does not match its length");
            let room = 8 * (response_words + usize::from(driver.response_words));
            (driver.response, body, (8 * request_words, 8 * response_words), room)
        } else {
            ensure!(
                4 * request_words == frame.len(),
                "a command's header does not match its length"
            );
            let common =
                abi::sizes(header.number).ok_or_else(|| Error::unsupported("this verb"))?;
            let (address, body) = if common.1 == 0 { (0, body) } else { split::<u64>(body)? };
            (address, body, common, if common.1 == 0 { 0 } else { 4 * response_words })
        };
        let response: &mut [u8] = match address {
            0 => &mut [],
            // SAFETY: the caller vouches for the address and the length.
            _ => unsafe {
                slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address as usize), room)
            },
        };
        let (request, driver_request) = body.split_at_checked(common.0).ok_or_else(too_short)?;
        let (response, driver_response) =
            response.split_at_mut_checked(common.1).ok_or_else(too_short)?;
        let (number, memory) = (header.number, None);
        Ok(Self { number, request, driver_request, response, driver_response, memory })
    }

    /// The driver's part of the request, which a newer driver may have extended with zeros.
    pub fn driver_request<T: Layout>(&self) -> Result<T> {
        let unknown = self.driver_request.get(size_of::<T>()..).unwrap_or_default();
        ensure!(
            unknown.iter().all(|&byte| byte == 0),
            "the driver asked for a feature unknown here"
        );
        Ok(T::from_prefix(self.driver_request))
    }

    /// Answers the driver with as much of `response` as it has room for.
    pub fn answer_driver(&mut self, response: &impl Layout) {
        self.driver_response.fill(0);
        copy_prefix(self.driver_response, response.as_bytes());
    }

    /// Hands `write` the bytes that a device file takes, and collects the answer.
    pub(crate) fn framed<E>(
        &mut self,
        write: impl FnOnce(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut answer = [0u8; MAX_ANSWER];
        write(&self.frame(answer.as_mut_ptr().expose_provenance() as u64))?;
        copy_prefix(self.response, &answer);
        copy_prefix(self.driver_response, &answer[self.response.len()..]);
        Ok(())
    }

    /// Hands `invoke` the method that carries it, and collects the answer.
    pub(crate) fn as_method(
        &mut self,
        invoke: impl FnOnce(&mut CarryCommand) -> Result<()>,
    ) -> Result<()> {
        let present = |bytes: Vec<u8>| Some(bytes).filter(|bytes| !bytes.is_empty());
        let has_link = self.number & EXTENDED == 0 && !self.response.is_empty();
        let (common, own) = (self.response.len(), self.driver_response.len());
        // The kernel puts the CQEs of a poll after the common part, however long that is.
        let [common, own] =
            if self.number == abi::PollCq::NUMBER { [common + own, 0] } else { [common, own] };
        let mut method = CarryCommand {
            number: self.number.into(),
            request: present([&[0; 8][..8 * usize::from(has_link)], self.request].concat()),
            driver_request: present(self.driver_request.into()),
            response: present(vec![0; common]),
            driver_response: present(vec![0; own]),
        };
        invoke(&mut method)?;
        let answer =
            [method.response, method.driver_response].map(Option::unwrap_or_default).concat();
        copy_prefix(self.response, &answer);
        copy_prefix(self.driver_response, &answer[self.response.len()..]);
        Ok(())
    }

    /// The bytes that ask for it to be answered at the address `response`.
    fn frame(&self, response: u64) -> Vec<u8> {
        let common = [self.request.len(), self.response.len()];
        let drivers = [self.driver_request.len(), self.driver_response.len()];
        assert!(common[1] + drivers[1] <= MAX_ANSWER);
        let header = |[request_words, response_words]: [u16; 2]| Header {
            number: self.number,
            request_words,
            response_words,
        };
        let join = |header: Header, link: &[u8]| {
            [header.as_bytes(), link, self.request, self.driver_request].concat()
        };
        if self.number & EXTENDED != 0 {
            let words = |bytes| (bytes / 8) as u16;
            let [request_words, response_words] = drivers.map(words);
            let extended = ExtendedHeader { response, request_words, response_words, reserved: 0 };
            return join(header(common.map(words)), extended.as_bytes());
        }
        let link = if self.response.is_empty() { &[] } else { response.as_bytes() };
        let request = size_of::<Header>() + link.len() + common[0] + drivers[0];
        join(header([request, common[1] + drivers[1]].map(|bytes| (bytes / 4) as u16)), link)
    }
}

fn split<T: FromBytes>(bytes: &[u8]) -> Result<(T, &[u8])> {
    T::read_from_prefix(bytes).map_err(|_| too_short())
}

fn too_short() -> Error {
    Error::new(libc::ENOSPC, "a command is too short for its request or its response")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::{DeallocPd, QueryDeviceEx, QueryPort};

    fn round_trip<C: Command>(driver_room: usize) {
        let (request, mut response) = (vec![1; size_of::<C>()], vec![0; size_of::<C::Response>()]);
        let mut driver_response = vec![0; driver_room];
        let mut call = Call {
            number: C::NUMBER,
            request: &request,
            driver_request: &[2; 8],
            response: &mut response,
            driver_response: &mut driver_response,
            memory: None,
        };
        let answer = |frame: &[u8]| {
            // SAFETY: `framed` names its own buffer.
            let seen = unsafe { Call::unframe(frame) }?;
            assert_eq!(
                (seen.number, seen.request, seen.driver_request),
                (C::NUMBER, &*request, &[2; 8][..])
            );
            seen.response.fill(3);
            seen.driver_response.fill(4);
            Ok::<_, Error>(())
        };
        call.framed(answer).unwrap();
        assert_eq!(
            (response, driver_response),
            (vec![3; size_of::<C::Response>()], vec![4; driver_room])
        );
    }

    #[test]
    fn each_framing_round_trips() {
        round_trip::<QueryPort>(16);
        round_trip::<QueryDeviceEx>(24);
        round_trip::<DeallocPd>(0);
    }

    #[test]
    fn a_method_carries_the_four_parts() {
        for (number, link) in [(QueryPort::NUMBER, 8), (QueryDeviceEx::NUMBER, 0)] {
            let (response, driver_response) = (&mut [0; 8], &mut [0; 4]);
            let mut call =
                Call { number, request: &[1; 8], response, driver_response, ..Call::default() };
            let answer = |method: &mut CarryCommand| {
                assert_eq!(method.request.as_ref().unwrap()[link..], [1; 8]);
                assert_eq!((method.number, &method.driver_request), (number.into(), &None));
                method.response.as_mut().unwrap().fill(3);
                method.driver_response.as_mut().unwrap().fill(4);
                Ok(())
            };
            call.as_method(answer).unwrap();
            assert_eq!((*response, *driver_response), ([3; 8], [4; 4]));
        }
    }

    #[test]
    fn a_request_may_be_long() {
        let (number, request) = (QueryDeviceEx::NUMBER, &[7; 4096][..]);
        let mut call = Call { number, request, ..Call::default() };
        let answer = |frame: &[u8]| {
            // SAFETY: `framed` names its own buffer.
            unsafe { Call::unframe(frame) }.map(|seen| assert_eq!(seen.request, request))
        };
        call.framed(answer).unwrap();
    }

    #[test]
    fn a_bad_frame_is_refused() {
        // SAFETY: none of these frames has a response address.
        let errno = |words: &[u32]| unsafe { Call::unframe(words.as_bytes()) }.unwrap_err().errno();
        assert_eq!(errno(&[4]), libc::ENOSPC);
        assert_eq!(errno(&[4, 2]), libc::ENOSPC);
        assert_eq!(errno(&[4, 9, 0]), libc::EINVAL);
        assert_eq!(errno(&[3, 1 << 16 | 4, 0, 0]), libc::ENOSPC);
        assert_eq!(errno(&[200, 2]), libc::EOPNOTSUPP);
    }
}
