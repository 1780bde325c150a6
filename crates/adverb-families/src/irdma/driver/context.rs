//! Opening the device, under either of the kernel's drivers: irdma, or i40iw before it.

use adverb_uverbs::{Channel, abi as uverbs};
use adverb_verbs::{Error, Result};

use crate::irdma::abi::{ContextOpened, OLD_VERSION, OpenContext, VERSION, negotiated};
use crate::irdma::layouts::Generation;

/// Makes the channel a context. What an older kernel leaves out of its answer is filled in, and
/// `version` is the one that was agreed.
pub fn open(channel: &dyn Channel) -> Result<(uverbs::ContextCreated, ContextOpened)> {
    let ask = |version| {
        let request =
            OpenContext { version, comp_mask: negotiated::RAW_DEPTHS, ..Default::default() };
        let (created, device) = channel.call_with(&uverbs::GetContext {}, &request)?;
        Ok::<_, Error>((created, ContextOpened { version, ..device }))
    };
    let (created, mut device) =
        ask(VERSION).or_else(|first| ask(OLD_VERSION).map_err(|_| first))?;
    if device.generation == 0 {
        return Ok((created, i40iw(device.version)));
    }
    if !matches!((device.generation, device.chunk), (1, 2) | (2, 8)) {
        let reason = format!("there is no driver for generation {} of irdma", device.generation);
        return Err(Error::new(libc::EPROTO, reason));
    }
    if device.comp_mask & negotiated::MIN_SLOTS == 0 {
        device.min_slots = 8;
    }
    Ok((created, device))
}

/// i40iw drives only the X722, so it says nothing of the device. Its doorbells have the key zero.
fn i40iw(version: u8) -> ContextOpened {
    ContextOpened {
        version,
        generation: Generation::First as u8,
        max_sge: 3,
        max_read_sge: 1,
        max_inline: 48,
        max_send_quanta: 2048,
        max_recv_quanta: 16384,
        min_slots: 4,
        chunk: 2,
        min_entries: 1,
        max_entries: (1 << 20) - 1,
        ..Default::default()
    }
}
