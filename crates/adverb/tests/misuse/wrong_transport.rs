//! A queue pair offers only its own operations.

use adverb::{Buffer, Qp, Rc, Remote, Request, Route, Uc, Ud, Xrc};

fn read_unreliably(qp: &mut Qp<Uc>, buffer: Buffer, remote: Remote) {
    let _ = qp.post(Request::read(buffer, remote));
}

fn write_a_datagram(qp: &mut Qp<Ud>, remote: Remote) {
    let _ = qp.post(Request::write(b"", remote));
}

fn route_a_connection(qp: &mut Qp<Rc>, route: &Route) {
    let _ = qp.post(Request::datagram(b"", route));
}

fn receive_on_a_sender(qp: &mut Qp<Xrc>, buffer: Buffer) {
    let _ = qp.receive(buffer);
}

fn main() {}
