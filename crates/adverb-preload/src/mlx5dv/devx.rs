//! The entry points of libmlx5 for DEVX.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use adverb_abi::mlx5dv::*;
use adverb_families::driver::DriverQp;
use adverb_families::mlx5::{Delivery, Devx, DevxObject, DevxUar, Mlx5, UarKind, Umem};
use adverb_insight::vendor;
use adverb_verbs::{Error, Result, ensure};

use super::{foreign_device, mlx5};
use crate::edge::{self, Errno, Handle, Object, Out, Released, Shared, array, room};
use crate::verbs::{Context, Qp, only};

/// What DEVX has made: the struct that the program sees, and what that stands for.
#[repr(C)]
pub(crate) struct Made<C, T> {
    c: Shared<C>,
    devx: Devx,
    inner: T,
}

// SAFETY: `c` comes first.
unsafe impl<C, T> Object for Made<C, T> {
    type C = C;
}

/// `struct mlx5dv_devx_obj`, which programs cannot look into.
type FirmwareObject = Made<(), DevxObject>;
type Memory = Made<mlx5dv_devx_umem, Umem>;
type Uar = Made<mlx5dv_devx_uar, Arc<DevxUar>>;
type EventChannel = Made<mlx5dv_devx_event_channel, OwnedFd>;
type AnswerChannel = Made<mlx5dv_devx_cmd_comp, OwnedFd>;

impl<C, T> Made<C, T> {
    fn handle(c: C, devx: Devx, inner: T) -> Handle<Self> {
        Handle::new(Self { c: Shared::new(c), devx, inner })
    }
}

entry! {
    fn mlx5dv_devx_general_cmd(
        context: Handle<Context>, input: *const u8, inlen: usize, out: *mut u8, outlen: usize,
    ) -> Errno {
        // SAFETY: the program passes mailboxes of these lengths.
        unsafe { exchange(input, inlen, out, outlen, |input, out| devx(&context)?.command(input, out)) }
    }

    fn mlx5dv_devx_obj_create(
        context: Handle<Context>, input: *const u8, inlen: usize, out: *mut u8, outlen: usize,
    ) -> Handle<FirmwareObject> {
        let devx = devx(&context)?;
        // SAFETY: the program passes mailboxes of these lengths.
        let object = unsafe { exchange(input, inlen, out, outlen, |input, out| devx.create(input, out)) }?;
        Ok(Made::handle((), devx, object))
    }

    fn mlx5dv_devx_obj_modify(
        obj: Handle<FirmwareObject>, input: *const u8, inlen: usize, out: *mut u8, outlen: usize,
    ) -> Errno {
        // SAFETY: the program passes mailboxes of these lengths.
        unsafe { exchange(input, inlen, out, outlen, |input, out| obj.devx.modify(obj.inner, input, out)) }
    }

    fn mlx5dv_devx_obj_query(
        obj: Handle<FirmwareObject>, input: *const u8, inlen: usize, out: *mut u8, outlen: usize,
    ) -> Errno {
        // SAFETY: the program passes mailboxes of these lengths.
        unsafe { exchange(input, inlen, out, outlen, |input, out| obj.devx.query(obj.inner, input, out)) }
    }

    teardown fn mlx5dv_devx_obj_destroy(obj: Released<FirmwareObject>) -> Errno {
        obj.devx.destroy(obj.inner).map(|()| obj.free())
    }

    fn mlx5dv_devx_qp_modify(
        qp: Handle<Qp>, input: *const u8, inlen: usize, out: *mut u8, outlen: usize,
    ) -> Errno {
        let (devx, qp) = of_qp(&qp)?;
        // SAFETY: the program passes mailboxes of these lengths.
        unsafe { exchange(input, inlen, out, outlen, |input, out| devx.modify(qp, input, out)) }
    }

    fn mlx5dv_devx_qp_query(
        qp: Handle<Qp>, input: *const u8, inlen: usize, out: *mut u8, outlen: usize,
    ) -> Errno {
        let (devx, qp) = of_qp(&qp)?;
        // SAFETY: the program passes mailboxes of these lengths.
        unsafe { exchange(input, inlen, out, outlen, |input, out| devx.query(qp, input, out)) }
    }

    fn mlx5dv_devx_umem_reg(context: Handle<Context>, addr: *mut c_void, size: usize, access: u32) -> Handle<Memory> {
        // SAFETY: the program lends the memory.
        unsafe { register(&context, addr, size, access, None) }
    }

    fn mlx5dv_devx_umem_reg_ex(context: Handle<Context>, umem_in: &mlx5dv_devx_umem_in) -> Handle<Memory> {
        only(0u64, umem_in.comp_mask, "comp_mask")?;
        // SAFETY: the program lends the memory.
        unsafe { register(&context, umem_in.addr, umem_in.size, umem_in.access, Some(umem_in.pgsz_bitmap)) }
    }

    teardown fn mlx5dv_devx_umem_dereg(umem: Released<Memory>) -> Errno {
        umem.devx.deregister(umem.inner).map(|()| umem.free())
    }

    fn mlx5dv_devx_alloc_uar(context: Handle<Context>, flags: u32) -> Handle<Uar> {
        only(MLX5DV_UAR_ALLOC_TYPE_NC | MLX5DV_UAR_ALLOC_TYPE_NC_DEDICATED, flags, "flags")?;
        let devx = devx(&context)?;
        let uar = devx.uar(match flags {
            0 => UarKind::BlueFlame,
            MLX5DV_UAR_ALLOC_TYPE_NC_DEDICATED => UarKind::Uncached,
            _ => UarKind::Shared,
        })?;
        let c = mlx5dv_devx_uar {
            reg_addr: uar.register(),
            base_addr: uar.address(),
            page_id: uar.page,
            mmap_off: uar.offset,
            comp_mask: 0,
        };
        Ok(Made::handle(c, devx, uar))
    }

    fn mlx5dv_devx_free_uar(devx_uar: Released<Uar>) {
        devx_uar.free();
        Ok(())
    }

    fn mlx5dv_devx_query_eqn(context: Handle<Context>, vector: u32, eqn: Out<u32>) -> Errno {
        devx(&context)?.eq_number(vector).map(|number| eqn.write(number))
    }

    fn mlx5dv_devx_create_event_channel(context: Handle<Context>, flags: u32) -> Handle<EventChannel> {
        let devx = devx(&context)?;
        let file = devx.event_channel(flags)?;
        Ok(Made::handle(mlx5dv_devx_event_channel { fd: file.as_raw_fd() }, devx, file))
    }

    fn mlx5dv_devx_destroy_event_channel(event_channel: Released<EventChannel>) {
        event_channel.free();
        Ok(())
    }

    fn mlx5dv_devx_subscribe_devx_event(
        event_channel: Handle<EventChannel>,
        obj: Option<Handle<FirmwareObject>>,
        events_sz: u16,
        events_num: *const u16,
        cookie: u64,
    ) -> Errno {
        ensure!(events_sz.is_multiple_of(2), "events_sz is {events_sz}, but it counts bytes");
        // SAFETY: the program passes a list of this size.
        let events = unsafe { array(events_num, usize::from(events_sz) / 2, "events_num") }?;
        subscribe(&event_channel, obj, events, Delivery::Cookie(cookie))
    }

    fn mlx5dv_devx_subscribe_devx_event_fd(
        event_channel: Handle<EventChannel>,
        fd: c_int,
        obj: Option<Handle<FirmwareObject>>,
        event_num: u16,
    ) -> Errno {
        subscribe(&event_channel, obj, &[event_num], Delivery::Counter(fd))
    }

    fn mlx5dv_devx_create_cmd_comp(context: Handle<Context>) -> Handle<AnswerChannel> {
        let devx = devx(&context)?;
        let file = devx.answer_channel()?;
        Ok(Made::handle(mlx5dv_devx_cmd_comp { fd: file.as_raw_fd() }, devx, file))
    }

    fn mlx5dv_devx_destroy_cmd_comp(cmd_comp: Released<AnswerChannel>) {
        cmd_comp.free();
        Ok(())
    }

    fn mlx5dv_devx_obj_query_async(
        obj: Handle<FirmwareObject>,
        input: *const u8,
        inlen: usize,
        outlen: usize,
        wr_id: u64,
        cmd_comp: Handle<AnswerChannel>,
    ) -> Errno {
        // SAFETY: the program passes a mailbox of this length.
        let input = unsafe { array(input, inlen, "in") }?;
        obj.devx.query_later(obj.inner, input, outlen, wr_id, cmd_comp.inner.as_fd())
    }
}

// The two functions that wait are plain reads, so a thread can be cancelled in them.
unsafe extern "C-unwind" {
    fn read(fd: c_int, bytes: *mut c_void, length: usize) -> isize;
}

#[unsafe(export_name = "adverb_mlx5dv_devx_get_event")]
unsafe extern "C-unwind" fn get_event(
    channel: *const mlx5dv_devx_event_channel,
    event: *mut c_void,
    length: usize,
) -> isize {
    // SAFETY: the program passes null or its live channel, and room of this length.
    unsafe { read_record(channel.as_ref().map(|channel| channel.fd), event, length) }
}

#[unsafe(export_name = "adverb_mlx5dv_devx_get_async_cmd_comp")]
unsafe extern "C-unwind" fn get_answer(
    channel: *const mlx5dv_devx_cmd_comp,
    answer: *mut c_void,
    length: usize,
) -> c_int {
    // SAFETY: the program passes null or its live channel, and room of this length.
    unsafe {
        let read = read_record(channel.as_ref().map(|channel| channel.fd), answer, length);
        if read < 0 { *libc::__errno_location() } else { 0 }
    }
}

/// Reads a record, which starts with a cookie, and returns its length or -1.
///
/// # Safety
///
/// `record` must have room for `length` bytes.
unsafe fn read_record(channel: Option<c_int>, record: *mut c_void, length: usize) -> isize {
    // SAFETY: the caller's promise.
    match channel.map_or(0, |channel| unsafe { read(channel, record, length) }) {
        0..8 => {
            edge::set_errno(libc::EINVAL);
            -1
        }
        read => read,
    }
}

fn devx(context: &Context) -> Result<Devx> {
    Ok(mlx5(context)?.devx())
}

fn of_qp(qp: &Qp) -> Result<(Devx, DevxObject)> {
    let devx = devx(&qp.context)?;
    let qp = vendor::qp::<DriverQp<Mlx5>>(&*qp.inner).ok_or_else(foreign_device)?;
    Ok((devx, qp.devx_object()))
}

/// Gives `command` the mailboxes, and the program the output if the firmware has written that.
///
/// # Safety
///
/// Each must be null, or have its length. They may overlap.
unsafe fn exchange<T>(
    input: *const u8,
    inlen: usize,
    out: *mut u8,
    outlen: usize,
    command: impl FnOnce(&[u8], &mut [u8]) -> Result<T>,
) -> Result<T> {
    let most = usize::from(u16::MAX);
    ensure!(inlen.max(outlen) <= most, "inlen and outlen may be at most {most}");
    // SAFETY: the caller's promise, and the input is copied before the output is borrowed.
    let (input, out) = unsafe { (array(input, inlen, "in")?.to_vec(), room(out, outlen, "out")?) };
    let mut output = vec![0; outlen];
    let result = command(&input, &mut output);
    if result.as_ref().err().map(Error::errno).is_none_or(|errno| errno == libc::EREMOTEIO) {
        out.iter_mut().zip(output).for_each(|(to, byte)| *to = MaybeUninit::new(byte));
    }
    result
}

/// # Safety
///
/// The memory must be lent until it is deregistered.
unsafe fn register(
    context: &Context,
    address: *mut c_void,
    size: usize,
    access: u32,
    page_sizes: Option<u64>,
) -> Result<Handle<Memory>> {
    let (devx, address) = (devx(context)?, address.expose_provenance() as u64);
    // SAFETY: the caller's promise.
    let umem = unsafe { devx.register(address, size as u64, access, page_sizes) }?;
    Ok(Made::handle(mlx5dv_devx_umem { umem_id: umem.id }, devx, umem))
}

fn subscribe(
    channel: &EventChannel,
    object: Option<Handle<FirmwareObject>>,
    events: &[u16],
    delivery: Delivery,
) -> Result<()> {
    let object = object.map(|object| object.inner);
    channel.devx.subscribe(channel.inner.as_fd(), object, events, delivery)
}
