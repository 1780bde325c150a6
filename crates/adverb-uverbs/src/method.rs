//! Methods: the commands that exist only as an `ioctl`, from `rdma/rdma_user_ioctl_cmds.h`.
//!
//! A method is a list of numbered attributes. A [`Method`] is a struct with a field for each, which
//! goes down with its arguments set, and comes back with its answers.

use std::os::fd::BorrowedFd;
use std::{ptr, slice};

use adverb_verbs::{Error, Result, ensure};
use rustix::ioctl::{self, Opcode, Updater, opcode};
use zerocopy::IntoBytes;

use crate::{Layout, copy_prefix};

/// The request number of every method.
pub const IOCTL: Opcode = opcode::read_write::<Header>(0x1b, 1);
/// The first number of a driver's own objects, methods and attributes.
pub const DRIVERS_OWN: u16 = 1 << 12;

const MANDATORY: u16 = 1 << 0;
const ANSWERED: u16 = 1 << 1;
const MOST_ATTRIBUTES: usize = 12;
/// An argument of up to this many bytes lies in its attribute.
const INLINE: usize = size_of::<u64>();

layouts! {
    Header[24] {
        length: u16, object: u16, method: u16, attributes: u16, reserved: u64, driver: u32, padding: u32,
    }
    /// `data` is a value, a handle, or the address of an answer or of a long argument.
    Attribute[16] { id: u16, length: u16, flags: u16, reserved: u16, data: u64 }
}

/// What an attribute is to its method.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// An argument.
    Given,
    /// An argument that is an object's handle, or a file descriptor.
    Named,
    /// An answer.
    Answer,
    /// The handle or file descriptor of the object that the method makes.
    Made,
}

/// The field for an attribute: an integer, a buffer of any length, or an `Option` of either.
pub trait Value {
    /// Its bytes, unless it is left out.
    fn bytes(&mut self) -> Option<&mut [u8]>;

    /// The same, once it has made what room it can for an attribute of `length` bytes.
    fn room(&mut self, length: usize) -> &mut [u8];
}

macro_rules! integers {
    ($($type:ty)+) => {$(
        impl Value for $type {
            fn bytes(&mut self) -> Option<&mut [u8]> {
                Some(self.as_mut_bytes())
            }

            fn room(&mut self, _: usize) -> &mut [u8] {
                self.as_mut_bytes()
            }
        }
    )+};
}
integers!(u8 u16 u32 u64 i32);

impl Value for Vec<u8> {
    fn bytes(&mut self) -> Option<&mut [u8]> {
        Some(self)
    }

    fn room(&mut self, length: usize) -> &mut [u8] {
        self.resize(length, 0);
        self
    }
}

impl<T: Value + Default> Value for Option<T> {
    fn bytes(&mut self) -> Option<&mut [u8]> {
        self.as_mut()?.bytes()
    }

    fn room(&mut self, length: usize) -> &mut [u8] {
        self.get_or_insert_default().room(length)
    }
}

/// A method's attributes. [`methods!`](crate::methods) declares these.
pub trait Method: Default {
    /// The number of its type of object, and its own.
    const NUMBERS: (u16, u16);
    /// What it does, for messages.
    const DOING: &str;

    /// The number, the role and the field of each attribute.
    fn attributes(&mut self) -> impl Iterator<Item = (u16, Role, &mut dyn Value)>;
}

/// Declares [`Method`]s, each with its numbers and the number of its first attribute. The
/// others count on from that, or from an `= number` after their type, as the variants of an enum do.
#[macro_export]
macro_rules! methods {
    ($($(#[$meta:meta])* $name:ident = $numbers:expr, $first:expr, $doing:literal {
        $($role:ident $field:ident: $type:ty $(= $id:expr)?),+ $(,)?
    })+) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, Default)]
        #[allow(missing_docs, reason = "the fields are the attributes of the C definition")]
        pub struct $name {
            $(pub $field: $type,)+
        }

        impl $crate::method::Method for $name {
            const NUMBERS: (u16, u16) = $numbers;
            const DOING: &str = $doing;

            fn attributes(
                &mut self,
            ) -> impl Iterator<Item = (u16, $crate::method::Role, &mut dyn $crate::method::Value)> {
                use $crate::method::{Role, Value};
                let mut next: u16 = $first;
                [$((None$(.or(Some($id)))?, Role::$role, &mut self.$field as &mut dyn Value)),+]
                    .into_iter()
                    .map(move |(id, role, value): (Option<u16>, _, _)| {
                        next = id.unwrap_or(next) + 1;
                        (next - 1, role, value)
                    })
            }
        }
    )+};
}

methods! {
    /// Carries a command. A request that is not extended starts with the address of its response,
    /// if it has one, as it does in a `write`.
    CarryCommand = (0, 0), 0, "carrying a command" {
        Given request: Option<Vec<u8>>, Answer response: Option<Vec<u8>>, Given number: u64,
        Given driver_request: Option<Vec<u8>> = DRIVERS_OWN, Answer driver_response: Option<Vec<u8>>,
    }
    /// Registers part of an allocation of device memory.
    RegisterDeviceMemory = (7, 0), 0, "registering device memory" {
        Made handle: u32, Given offset: u64, Given length: u64, Named pd: u32, Given access: u32,
        Named memory: u32, Answer lkey: u32, Answer rkey: u32,
    }
    /// Brings in pages of on-demand regions. `sges` is a list of [`Sge`](crate::abi::Sge).
    Advise = (7, 2), 0, "prefetching" {
        Named pd: u32, Given advice: u64, Given flags: u32, Given sges: Vec<u8>,
    }
    /// Frees device memory.
    FreeDeviceMemory = (14, 1), 0, "freeing device memory" { Named handle: u32 }
    /// What [`DeregisterRegion`](crate::abi::DeregisterRegion) does.
    DestroyRegion = (7, 1), 0, "deregistering memory" { Named handle: u32 }
    /// Lists the GIDs of every port, each as a [`GidEntry`](crate::abi::GidEntry) in `size` bytes.
    QueryGidTable = (0, 5), 0, "listing GIDs" {
        Given size: u64, Given flags: Option<u32>, Answer entries: Vec<u8>, Answer count: u64,
    }
    /// Reads one of those.
    QueryGid = (0, 6), 0, "querying a GID" {
        Given port: u32, Given index: u32, Given flags: Option<u32>, Answer entry: Vec<u8>,
    }
    /// Registers part of a dma-buf.
    RegisterDmaBuf = (7, 4), 0, "registering a file descriptor" {
        Made handle: u32, Named pd: u32, Given offset: u64, Given length: u64, Given iova: u64,
        Given file: i32, Given access: u32, Answer lkey: u32, Answer rkey: u32,
    }
}

impl Advise {
    /// The advice that the pages be readable.
    pub const READ: u64 = 0;
    /// That they be writable too.
    pub const WRITE: u64 = 1;
    /// That only those which exist be shown to the device.
    pub const NO_FAULT: u64 = 2;
    /// The flag that has the call wait, and report a missing page.
    pub const WAITS: u32 = 1 << 0;
}

/// One method in flight. The addresses in it are readable, and those of answers are writable.
#[derive(Debug)]
pub struct Invocation<'a> {
    header: Header,
    attributes: &'a mut [Attribute],
}

impl<'a> Invocation<'a> {
    /// Reads what a library passed to `ioctl`.
    ///
    /// # Safety
    ///
    /// `frame` must be an aligned header and its attributes. Those, and the room that they name
    /// for answers, must be writable and otherwise unused for `'a`. Long arguments must be readable.
    pub unsafe fn unframe(frame: *mut u8) -> Result<Self> {
        // SAFETY: the caller's promise.
        let header = unsafe { frame.cast::<Header>().read() };
        let count = usize::from(header.attributes);
        ensure!(header.length == length(count), "a method's header does not match its length");
        // SAFETY: the caller's promise.
        let attributes =
            unsafe { slice::from_raw_parts_mut(frame.add(size_of::<Header>()).cast(), count) };
        Ok(Self { header, attributes })
    }

    /// The [numbers](Method::NUMBERS) of its method.
    pub fn numbers(&self) -> (u16, u16) {
        (self.header.object, self.header.method)
    }

    /// The kernel's number for the driver that the caller takes the device to have.
    pub fn driver(&self) -> u32 {
        self.header.driver
    }

    /// Decodes the arguments, has `handle` fill in the answers, and encodes those. It encodes them
    /// after `EREMOTEIO` too, which says that they hold the reason for the failure.
    pub fn answer<M: Method>(&mut self, handle: impl FnOnce(&mut M) -> Result<()>) -> Result<()> {
        let mut method = M::default();
        let known = Vec::from_iter(method.attributes().map(|(id, ..)| id));
        if self.attributes.iter().any(|it| it.flags & MANDATORY != 0 && !known.contains(&it.id)) {
            return Err(Error::new(
                libc::EPROTONOSUPPORT,
                "a method has an attribute unknown here",
            ));
        }
        for (id, role, value) in method.attributes() {
            match self.find(id) {
                // SAFETY: an invocation's addresses are readable.
                Some(attribute) => unsafe { attribute.decode(role, value) }?,
                None => ensure!(value.bytes().is_none(), "a method lacks its attribute {id}"),
            }
        }
        let result = handle(&mut method);
        if result.as_ref().is_err_and(|error| error.errno() != libc::EREMOTEIO) {
            return result;
        }
        for (id, role, value) in method.attributes() {
            if let (Some(attribute), Some(bytes)) = (self.find(id), value.bytes()) {
                // SAFETY: the addresses of an invocation's answers are writable.
                unsafe { attribute.encode(role, bytes) };
            }
        }
        result
    }

    /// Hands `invoke` the invocation of `method` for this `driver`, whose answers land in `method`.
    pub(crate) fn framed<M: Method>(
        method: &mut M,
        driver: u32,
        invoke: impl FnOnce(&mut Invocation<'_>) -> Result<()>,
    ) -> Result<()> {
        let present = method
            .attributes()
            .filter_map(|(id, role, value)| Some(Attribute::new(id, role, value.bytes()?)));
        let mut attributes = present.collect::<Result<Vec<_>>>()?;
        let header = Header {
            length: length(attributes.len()),
            object: M::NUMBERS.0,
            method: M::NUMBERS.1,
            attributes: attributes.len() as u16,
            driver,
            ..Header::default()
        };
        let mut invocation = Invocation { header, attributes: &mut attributes };
        invoke(&mut invocation)?;
        for (id, role, value) in method.attributes() {
            if let (Role::Made, Some(made), Some(bytes)) =
                (role, invocation.find(id), value.bytes())
            {
                copy_prefix(bytes, &made.data.to_le_bytes());
            }
        }
        Ok(())
    }

    /// Passes it to the kernel.
    ///
    /// # Safety
    ///
    /// As for [`Channel::invoke`](crate::Channel::invoke).
    pub(crate) unsafe fn send(&mut self, file: BorrowedFd<'_>) -> rustix::io::Result<()> {
        #[repr(C)]
        struct Frame(Header, [Attribute; MOST_ATTRIBUTES]);
        let mut frame = Frame(self.header, Default::default());
        let count = self.attributes.len();
        frame.1.get_mut(..count).ok_or(rustix::io::Errno::INVAL)?.copy_from_slice(self.attributes);
        // SAFETY: the frame has the length that its header gives, and its addresses are writable.
        unsafe { ioctl::ioctl(file, Updater::<IOCTL, _>::new(&mut frame)) }?;
        self.attributes.copy_from_slice(&frame.1[..count]);
        Ok(())
    }

    fn find(&mut self, id: u16) -> Option<&mut Attribute> {
        self.attributes.iter_mut().find(|attribute| attribute.id == id)
    }
}

impl Attribute {
    fn new(id: u16, role: Role, bytes: &mut [u8]) -> Result<Self> {
        let (length, data) = match role {
            Role::Named | Role::Made => (0, u64::from_prefix(bytes)),
            Role::Given if bytes.len() <= INLINE => (bytes.len(), u64::from_prefix(bytes)),
            _ => (bytes.len(), bytes.as_mut_ptr().expose_provenance() as u64),
        };
        ensure!(length <= u16::MAX.into(), "a buffer has {length} bytes, more than a method takes");
        Ok(Self { id, length: length as u16, flags: MANDATORY, reserved: 0, data })
    }

    /// Takes an argument into `value`, or makes room there for an answer.
    ///
    /// # Safety
    ///
    /// Its address, if it has one, must be null or readable.
    unsafe fn decode(&self, role: Role, value: &mut dyn Value) -> Result<()> {
        let (id, length) = (self.id, usize::from(self.length));
        let (bytes, is_inline) = (value.room(length), role != Role::Answer && length <= INLINE);
        match role {
            Role::Answer => ensure!(length >= bytes.len(), "attribute {id} is too short"),
            _ => ensure!(length <= bytes.len().max(INLINE), "attribute {id} is too long"),
        }
        if !is_inline && self.data == 0 {
            return Err(Error::new(libc::EFAULT, format!("the address of attribute {id} is NULL")));
        }
        match role {
            Role::Named => copy_prefix(bytes, &self.data.to_le_bytes()),
            Role::Given if is_inline => {
                let given = &self.data.to_le_bytes()[..length];
                let fits = given.iter().skip(bytes.len()).all(|&byte| byte == 0);
                ensure!(fits, "attribute {id} is too big");
                copy_prefix(bytes, given);
            }
            // SAFETY: the caller's promise, and the length was checked.
            Role::Given => unsafe { bytes.as_mut_ptr().copy_from(self.address(), length) },
            _ => {}
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The address of an answer must be writable.
    unsafe fn encode(&mut self, role: Role, bytes: &[u8]) {
        if role == Role::Made {
            self.data = u64::from_prefix(bytes);
        } else if role == Role::Answer {
            let length = bytes.len().min(self.length.into());
            // SAFETY: the caller's promise.
            unsafe { self.address().copy_from(bytes.as_ptr(), length) };
            self.flags |= ANSWERED;
        }
    }

    fn address(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.data as usize)
    }
}

/// The error of a method that a device does not have, as a kernel without any gives it.
pub fn unknown() -> Error {
    Error::new(libc::EPROTONOSUPPORT, "the device has no such method").routine()
}

fn length(attributes: usize) -> u16 {
    (size_of::<Header>() + attributes * size_of::<Attribute>()).try_into().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn register(tamper: fn(&mut [Attribute])) -> Result<RegisterDmaBuf> {
        let mut asked = RegisterDmaBuf { pd: 3, iova: 1 << 40, file: -1, ..Default::default() };
        Invocation::framed(&mut asked, 6, |invocation| {
            tamper(invocation.attributes);
            invocation.answer(|method: &mut RegisterDmaBuf| {
                assert_eq!((method.pd, method.iova, method.file), (3, 1 << 40, -1));
                (method.handle, method.lkey, method.rkey) = (7, 8, 9);
                Ok(())
            })
        })?;
        Ok(asked)
    }

    methods! {
        Reverse = (1, 1), 5, "reversing" { Given input: Vec<u8>, Given fails: Option<i32> = DRIVERS_OWN, Answer output: Vec<u8> }
    }

    #[test]
    fn buffers_of_any_length_cross_even_when_the_device_refuses() {
        for (length, fails, is_answered) in
            [(3, None, true), (300, Some(libc::EREMOTEIO), true), (9, Some(libc::EINVAL), false)]
        {
            let input = Vec::from_iter((1..=length).map(|byte: usize| byte as u8));
            let mut method = Reverse { input, fails, output: vec![0; length] };
            let result = Invocation::framed(&mut method, 1, |invocation| {
                assert_eq!(invocation.attributes.last().unwrap().id, DRIVERS_OWN + 1);
                invocation.answer(|Reverse { input, fails, output }| {
                    output.iter_mut().zip(input.iter().rev()).for_each(|(to, from)| *to = *from);
                    fails.map_or(Ok(()), |errno| Err(Error::new(errno, "as asked")))
                })
            });
            assert_eq!(result.err().map(|error| error.errno()), fails);
            assert_eq!(method.output.iter().eq(method.input.iter().rev()), is_answered);
        }
    }

    #[test]
    fn arguments_go_down_and_answers_come_back() {
        let answered = register(|_| {}).unwrap();
        assert_eq!((answered.handle, answered.lkey, answered.rkey), (7, 8, 9));
        assert_eq!(IOCTL, 0xc018_1b01);
    }

    #[test]
    fn a_bad_attribute_is_refused() {
        let errno = |tamper| register(tamper).unwrap_err().errno();
        assert_eq!(errno(|attributes| attributes[2].id = 99), libc::EPROTONOSUPPORT);
        assert_eq!(errno(|attributes| attributes[2].id = 1), libc::EINVAL);
        assert_eq!(errno(|attributes| attributes[2].length = 9), libc::EINVAL);
        assert_eq!(errno(|attributes| attributes[7].length = 2), libc::EINVAL);
    }
}
