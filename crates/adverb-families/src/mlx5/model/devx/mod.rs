//! DEVX: a program's own commands to the firmware.
//!
//! This file is the kernel's part, after `devx.c`: it decides which commands pass, and keeps a handle
//! for each object. The firmware's part makes the same queues as verbs do, in the program's umems.

mod dct;
mod events;
mod fields;
mod general;
mod mailbox;
mod queues;
mod states;
mod umem;

use std::collections::HashMap;
use std::sync::Arc;

use adverb_uverbs::Queue;
use adverb_uverbs::method::{self, Invocation, Method};
use adverb_verbs::{Error, Result, ensure};
use events::{Channels, Eqe};
use fields::header;
use mailbox::{Input, Output, Refusal, Status};
use umem::{Umem, Umems};

use super::Mlx5Hardware;
use crate::driver::foreign;
use crate::mlx5::methods::*;
use crate::model::{OwnEvent, OwnQueues};

type Context<'a> = OwnQueues<'a, Mlx5Hardware>;

/// The least bytes in a mailbox.
const HEADER: usize = 16;
/// The number of the EQ of the first completion vector. Those before it are the kernel's.
const FIRST_EQ: u32 = 4;
/// Handles start here, apart from those of the queues of verbs.
const FIRST_HANDLE: u32 = 1 << 31;

/// The opcodes that `devx_is_whitelist_cmd` allows without DEVX.
const WHITELISTED: [u32; 4] = [0x100, 0x740, 0x752, 0x762];
/// Those that `devx_is_general_cmd` adds, besides a range.
const GENERAL: [u32; 13] =
    [0x101, 0x10a, 0x750, 0x754, 0x760, 0x76f, 0x770, 0x80a, 0x80d, 0x822, 0x824, 0x826, 0x842];
/// Those of `devx_is_obj_create_cmd`.
const CREATING: [u32; 29] = [
    0x200, 0x400, 0x500, 0x600, 0x700, 0x705, 0x710, 0x717, 0x771, 0x782, 0x800, 0x806, 0x80e,
    0x816, 0x827, 0x829, 0x900, 0x904, 0x908, 0x90c, 0x912, 0x916, 0x930, 0x933, 0x936, 0x939,
    0x93d, 0x940, 0xa00,
];

/// A context's state.
#[derive(Default)]
pub(super) struct Devx {
    umems: Umems,
    channels: Channels,
    objects: HashMap<u32, Object>,
    /// How many objects it has made. No handle is used twice, so no event reaches a later object.
    made: u32,
}

struct Object {
    kind: Kind,
    /// The model's handle for its queue.
    queue: u32,
    /// What commands name it by.
    number: u32,
    _umems: Vec<Arc<Umem>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Cq,
    Rmp,
    Qp,
    Dct,
}

/// A command that the model has.
struct Command<F> {
    opcode: u32,
    name: &'static str,
    /// The bytes in its input.
    length: usize,
    run: F,
}

impl<F> Command<F> {
    const fn new(opcode: u32, name: &'static str, length: usize, run: F) -> Self {
        Self { opcode, name, length, run }
    }

    /// Has `run` carry out that one of `commands` which `input` asks for.
    fn give<T>(
        commands: &[Self],
        input: Input<'_>,
        output: &mut [u8],
        run: impl FnOnce(&Self, &mut Output<'_>) -> Result<T, Refusal>,
    ) -> Result<T> {
        ensure!(output.len() >= HEADER, "outlen is {}, less than {HEADER}", output.len());
        let (opcode, given, output) =
            (input.get(header::OPCODE), input.0.len(), &mut Output(output));
        let command = commands.iter().find(|command| command.opcode == opcode);
        let command @ Self { name, length, .. } = command.ok_or_else(|| unmodelled(opcode))?;
        let result = match given < *length {
            true => {
                let reason = format!("inlen is {given}, but its input has {length} bytes");
                Err(Refusal::Firmware(Status::BadInputLength, reason))
            }
            false => run(command, output),
        };
        result.map_err(|refusal| refusal.report(name, opcode, output))
    }
}

impl Devx {
    pub(super) fn raise(&mut self, event: OwnEvent) {
        let (handle, kind) = match event {
            OwnEvent::Port(port, kind) => {
                return Eqe::of_port(kind, port)
                    .into_iter()
                    .for_each(|eqe| self.channels.raise(None, eqe));
            }
            OwnEvent::Completion(handle) => (handle, None),
            OwnEvent::Queue(handle, kind) => (handle, Some(kind)),
        };
        let Some(object) = self.objects.get(&handle) else { return };
        let eqe = match kind {
            Some(kind) => Eqe::of_queue(kind, object.kind.queue_type(), object.number),
            None => Some(Eqe::completion(object.number)),
        };
        eqe.into_iter().for_each(|eqe| self.channels.raise(Some(handle), eqe));
    }

    /// Returns whether every event has now reached its file descriptor.
    pub(super) fn flush(&mut self) -> bool {
        self.channels.flush()
    }

    fn object(&self, handle: u32) -> Result<&Object> {
        self.objects.get(&handle).ok_or_else(|| foreign("object"))
    }

    fn subscribe(&mut self, method: &Subscribe) -> Result<()> {
        method.object.map(|handle| self.object(handle)).transpose()?;
        self.channels.subscribe(method)
    }
}

impl Kind {
    /// What an EQE calls it.
    fn queue_type(self) -> u8 {
        match self {
            Self::Cq | Self::Qp => 0,
            Self::Rmp => 1,
            Self::Dct => 6,
        }
    }

    /// That which a command of `devx_is_obj_modify_cmd` is about.
    fn modified_by(opcode: u32) -> Option<Self> {
        match opcode {
            0x403 => Some(Self::Cq),
            0x502..=0x507 | 0x50a | 0x50e => Some(Self::Qp),
            0x714 => Some(Self::Dct),
            0x90d => Some(Self::Rmp),
            _ => None,
        }
    }

    /// The same for `devx_is_obj_query_cmd`.
    fn queried_by(opcode: u32) -> Option<Self> {
        match opcode {
            0x402 => Some(Self::Cq),
            0x50b => Some(Self::Qp),
            0x713 => Some(Self::Dct),
            0x90f => Some(Self::Rmp),
            _ => None,
        }
    }
}

/// Answers a method of DEVX.
pub(super) fn invoke(context: &mut Context<'_>, invocation: &mut Invocation<'_>) -> Result<()> {
    macro_rules! methods {
        ($($type:ident($method:ident) => $body:expr,)+) => {
            match invocation.numbers() {
                $($type::NUMBERS => invocation.answer(|$method: &mut $type| $body),)+
                _ => Err(method::unknown()),
            }
        };
    }
    methods! {
        RegisterUmem(method) => check_allowed(context).and_then(|()| devx(context).umems.register(method)),
        DeregisterUmem(method) => devx(context).umems.deregister(method.handle),
        General(method) => give_general(context, method),
        QueryEqn(method) => query_eqn(context, method),
        Subscribe(method) => check_allowed(context).and_then(|()| devx(context).subscribe(method)),
        CreateObject(method) => create(context, method),
        DestroyObject(method) => destroy(context, method.handle),
        ModifyObject(method) => modify(context, method),
        QueryObject(method) => query(context, method.handle, &method.input, &mut method.output),
        QueryLater(method) => query_later(context, method),
        CreateAnswerChannel(method) => devx(context).channels.create_for_answers().map(|file| method.file = file),
        CreateEventChannel(method) => devx(context).channels.create_for_events(method.flags).map(|file| method.file = file),
    }
}

fn devx<'a>(context: &'a mut Context<'_>) -> &'a mut Devx {
    &mut context.hardware_mut().devx
}

fn mailbox(input: &[u8]) -> Result<Input<'_>> {
    ensure!(input.len() >= HEADER, "inlen is {}, less than {HEADER}", input.len());
    Ok(Input(input))
}

fn check_allowed(context: &Context<'_>) -> Result<()> {
    ensure!(context.hardware().context.has_devx, "the context was opened without DEVX");
    Ok(())
}

/// The checks of every command that is about an object.
fn admit<'a>(context: &Context<'_>, input: &'a [u8]) -> Result<Input<'a>> {
    let input = mailbox(input)?;
    ensure!(!input.has(header::VHCA_TUNNEL_ID), "vhca_tunnel_id must be 0");
    check_allowed(context).map(|()| input)
}

fn unmodelled(opcode: u32) -> Error {
    Error::unsupported(&format!("the DEVX command {opcode:#x}"))
}

fn give_general(context: &mut Context<'_>, General { input, output }: &mut General) -> Result<()> {
    let input = mailbox(input)?;
    let opcode = input.get(header::OPCODE);
    if !WHITELISTED.contains(&opcode) {
        check_allowed(context)?;
        let is_general = GENERAL.contains(&opcode) || (0xb00..0xd00).contains(&opcode);
        ensure!(is_general, "the opcode {opcode:#x} is not that of a general command");
    }
    Command::give(&general::COMMANDS, input, output, |it, output| (it.run)(context, input, output))
}

fn query_eqn(context: &Context<'_>, QueryEqn { vector, number }: &mut QueryEqn) -> Result<()> {
    let vectors = context.limits().completion_vectors;
    ensure!(*vector < vectors, "vector is {vector}, but the device has {vectors}");
    *number = FIRST_EQ + *vector;
    Ok(())
}

fn create(context: &mut Context<'_>, method: &mut CreateObject) -> Result<()> {
    let input = admit(context, &method.input)?;
    let opcode = input.get(header::OPCODE);
    ensure!(CREATING.contains(&opcode), "the opcode {opcode:#x} creates no object");
    let handle = FIRST_HANDLE.checked_add(devx(context).made);
    let handle = handle.ok_or_else(|| Error::exhausted("the context has used all its handles"))?;
    let object = Command::give(&queues::COMMANDS, input, &mut method.output, |it, output| {
        let object = (it.run)(context, input, handle)?;
        log::trace!("devx {} {:#x}", it.name, object.number);
        output.set(header::NUMBER, object.number);
        Ok(object)
    })?;
    devx(context).made += 1;
    devx(context).objects.insert(handle, object);
    method.handle = handle;
    Ok(())
}

fn destroy(context: &mut Context<'_>, handle: u32) -> Result<()> {
    let &Object { kind, queue, .. } = devx(context).object(handle)?;
    context.destroy(match kind {
        Kind::Cq => Queue::Completion(queue),
        Kind::Rmp => Queue::SharedRecv(queue),
        Kind::Qp | Kind::Dct => Queue::Send(queue),
    })?;
    devx(context).objects.remove(&handle);
    devx(context).channels.forget(handle);
    Ok(())
}

/// The model's handle for the queue that a command is about, which `devx_is_valid_obj_id` checks
/// to be the object with this `handle`.
fn subject(
    context: &mut Context<'_>,
    handle: u32,
    input: Input<'_>,
    kind: fn(u32) -> Option<Kind>,
) -> Result<u32> {
    let (opcode, named) = (input.get(header::OPCODE), input.get(header::NUMBER));
    let (queue, number) = if handle >= FIRST_HANDLE {
        let object = devx(context).object(handle)?;
        ensure!(
            kind(opcode) == Some(object.kind),
            "the opcode {opcode:#x} is not for this call and object"
        );
        (object.queue, object.number)
    } else if kind(opcode) == Some(Kind::Qp) {
        (handle, states::verbs_qp(context, handle)?.0)
    } else {
        return Err(unmodelled(opcode));
    };
    ensure!(named == number, "the command names {named:#x}, but the object is {number:#x}");
    Ok(queue)
}

fn modify(context: &mut Context<'_>, method: &mut ModifyObject) -> Result<()> {
    let input = admit(context, &method.input)?;
    let qp = subject(context, method.handle, input, Kind::modified_by)?;
    Command::give(&states::TRANSITIONS, input, &mut method.output, |it, _| {
        states::modify(context, qp, input, it.run)?;
        log::trace!("devx {} {:#x}", it.name, input.get(header::NUMBER));
        Ok(())
    })
}

fn query(context: &mut Context<'_>, handle: u32, input: &[u8], output: &mut [u8]) -> Result<()> {
    let input = admit(context, input)?;
    let qp = subject(context, handle, input, Kind::queried_by)?;
    Command::give(&states::QUERIES, input, output, |it, output| (it.run)(context, qp, output))
}

/// The firmware answers at once, so the answer is there when the method returns.
fn query_later(context: &mut Context<'_>, method: &QueryLater) -> Result<()> {
    ensure!(method.length <= u16::MAX.into(), "outlen is {}, more than 65535", method.length);
    let mut output = vec![0; method.length as usize];
    match query(context, method.handle, &method.input, &mut output) {
        Err(refusal) if refusal.errno() == libc::EREMOTEIO => log::warn!("{refusal}"),
        result => result?,
    }
    devx(context).channels.answer(method.channel, method.id, &output)
}
