//! What the connection manager knows of a network namespace: its addresses, and who has each port.
//!
//! A process may have tens of thousands of ports, and Linux searches a file's locks one by one. So
//! a port is a record in a sparse file, which counts for as long as the process that it names lives.

use std::io;

use adverb_sys::file_size::growing;
use adverb_sys::fork::PrivateFd;
use adverb_sys::range_lock;
use adverb_verbs::cm::PortSpace;
use adverb_verbs::{Error, Gid, Result};
use rustix::io::{pread, pwrite};

use super::board::Board;
use super::{Claims, Directory, NodeId};

/// The addresses come first in the file, and end at a zero one. The ports' records lie beyond.
const MAX_ADDRESSES: usize = 1024;

/// A port of the connection manager, in its space.
pub type Port = (PortSpace, u16);

/// A port has an owner already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Taken {
    /// Whether that bound it to a wildcard or a loopback address.
    pub on_any_address: bool,
}

/// A port's owner, and [`Taken::on_any_address`].
type Record = [u8; 5];

pub struct Namespace {
    /// Its inode.
    pub id: u32,
    file: PrivateFd,
}

impl Namespace {
    pub fn open(directory: &Directory, board: &Board, id: u32) -> Result<Self> {
        let file = directory.file(&board.name_for(format_args!("namespace-{id}")));
        Ok(Self { id, file: file.map_err(failed)? })
    }

    pub fn set_addresses(&self, addresses: impl Iterator<Item = Gid>) -> Result<()> {
        let list = addresses.take(MAX_ADDRESSES - 1).chain([Gid::default()]);
        self.write(&Vec::from_iter(list.flat_map(|gid| gid.0)), 0)
    }

    pub fn has_address(&self, address: Gid) -> Result<bool> {
        let mut bytes = vec![0; MAX_ADDRESSES * size_of::<Gid>()];
        pread(&self.file, &mut bytes, 0).map_err(failed)?;
        let list = bytes.as_chunks().0.iter().map(|&gid| Gid(gid));
        Ok(list.take_while(|&gid| gid != Gid::default()).any(|gid| gid == address))
    }

    /// Takes a port for the process of `claims`, unless any process has it.
    pub fn claim(
        &self,
        port: Port,
        on_any_address: bool,
        claims: &Claims,
    ) -> Result<Result<(), Taken>> {
        let at = offset(port);
        if !range_lock::try_lock(&self.file, at..at + 1).map_err(failed)? {
            return Ok(Err(Taken { on_any_address }));
        }
        let [a, b, c, d] = claims.id().raw().to_ne_bytes();
        let taken = self.read(port, claims).and_then(|found| match found {
            Some((_, taken)) => Ok(Err(taken)),
            None => self.write(&[a, b, c, d, on_any_address.into()], at).map(Ok),
        });
        // Releasing a whole lock allocates nothing, and so does not fail.
        let _ = range_lock::unlock(&self.file, at..at + 1);
        taken
    }

    pub fn release(&self, port: Port) {
        // If this fails, the port is still released by this process's end.
        let _ = self.write(&Record::default(), offset(port));
    }

    pub fn owner(&self, port: Port, claims: &Claims) -> Result<Option<NodeId>> {
        Ok(self.read(port, claims)?.map(|(owner, _)| owner))
    }

    fn read(&self, port: Port, claims: &Claims) -> Result<Option<(NodeId, Taken)>> {
        // A record beyond the end of the file stays zero.
        let mut record = Record::default();
        pread(&self.file, &mut record, offset(port)).map_err(failed)?;
        let [owner @ .., any] = record;
        let Some(owner) = NodeId::from_raw(u32::from_ne_bytes(owner)) else { return Ok(None) };
        Ok(claims.is_seated(owner)?.then_some((owner, Taken { on_any_address: any != 0 })))
    }

    fn write(&self, bytes: &[u8], at: u64) -> Result<()> {
        growing(|| pwrite(&self.file, bytes, at)).map(drop).map_err(failed)
    }
}

/// Where a port's record is. The spaces differ in their low bytes, none of which is zero.
/// No record crosses a page, where a read could see half of a write.
fn offset((space, port): Port) -> u64 {
    size_of::<Record>().next_power_of_two() as u64
        * (u64::from(space as u8) << 16 | u64::from(port))
}

fn failed(error: impl Into<io::Error>) -> Error {
    Error::system("using the fabric's table of addresses and ports", error.into())
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    const PORT: Port = (PortSpace::Tcp, 7471);

    /// A process in the namespace `id`.
    fn member(root: &tempfile::TempDir, id: u32) -> (Namespace, Claims) {
        let directory = Directory::open(&root.path().join("fabric")).unwrap();
        let board = Board::open(&directory).unwrap();
        (Namespace::open(&directory, &board, id).unwrap(), Claims::take_seat(&directory).unwrap())
    }

    #[test]
    fn a_port_has_one_owner_in_each_namespace() {
        let root = tempfile::tempdir().unwrap();
        let [a, b, apart] = [1, 1, 2].map(|id| member(&root, id));
        let claims = [&a, &a, &b, &apart].map(|(table, claims)| table.claim(PORT, true, claims));
        let taken = Err(Taken { on_any_address: true });
        assert_eq!(claims, [Ok(()), taken, taken, Ok(())].map(Ok));
        assert_eq!(b.0.owner(PORT, &b.1), Ok(Some(a.1.id())));
        a.0.release(PORT);
        assert_eq!(b.0.claim(PORT, false, &b.1), Ok(Ok(())));
        assert_eq!(a.0.claim(PORT, true, &a.1), Ok(Err(Taken { on_any_address: false })));
    }

    #[test]
    fn a_port_does_not_pass_to_the_next_holder_of_a_seat() {
        let root = tempfile::tempdir().unwrap();
        let (table, claims) = member(&root, 1);
        assert_eq!(table.claim(PORT, false, &claims), Ok(Ok(())));
        drop(claims);
        assert_eq!(table.owner(PORT, &member(&root, 1).1), Ok(None));
    }

    #[test]
    fn a_shorter_list_of_addresses_replaces_a_longer() {
        let (table, _) = member(&tempfile::tempdir().unwrap(), 1);
        let all = [1, 2, 3].map(|host| Gid::from(IpAddr::from([192, 0, 2, host])));
        table.set_addresses(all.into_iter()).unwrap();
        table.set_addresses(all.into_iter().take(1)).unwrap();
        assert_eq!(all.map(|gid| table.has_address(gid)), [Ok(true), Ok(false), Ok(false)]);
    }
}
