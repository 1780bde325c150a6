//! A posted buffer is out of the program's reach, and so is any slice of it.

use adverb::{Buffer, Qp, Rc, Result};

fn after_sending(qp: &mut Qp<Rc>, mut buffer: Buffer) -> Result<()> {
    qp.send(buffer)?;
    buffer.fill(0);
    Ok(())
}

fn through_a_slice(qp: &mut Qp<Rc>, buffer: Buffer) -> Result<u8> {
    let slice = &buffer[..];
    qp.receive(buffer)?;
    Ok(slice[0])
}

fn main() {}
