//! One process writes straight into the memory of another.

use adverb::{Access, Device, Listener, Rc, Remote, Request};
use std::{env, process::Command};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open()?;
    let (domain, mut cq) = (device.domain()?, device.completion_queue()?);
    let mut qp = domain.qp::<Rc>(&cq)?;

    if let Some(server) = env::args().nth(1) {
        // The client learns where to write as it connects.
        let target = Remote::from_bytes(&qp.dial(server, &[])?)?;
        qp.post(Request::write(domain.buffer_from("hello, RDMA")?, target))?;
        cq.wait()?;
    } else {
        // The server shares 11 bytes, and starts the client.
        let memory = domain.shared_memory(11, Access::REMOTE_WRITE)?;
        let mut listener = Listener::bind(&device, "127.0.0.1:0")?;
        let address = listener.local_addr().to_string();
        let mut client = Command::new(env::current_exe()?).arg(address).spawn()?;
        listener.wait()?.accept(&mut qp, &memory.remote().to_bytes())?;
        client.wait()?;
        assert_eq!(memory.to_vec(), b"hello, RDMA");
        println!("the client wrote: {}", String::from_utf8(memory.to_vec())?);
    }
    Ok(())
}
