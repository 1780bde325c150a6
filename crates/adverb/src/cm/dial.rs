//! The client's side.

use std::net::ToSocketAddrs;

use super::negotiation::Negotiation;
use super::resolved;
use crate::{Qp, Rc, Result};

impl Qp<Rc> {
    /// Connects it to the server that listens at `address`, and returns the server's private data.
    /// Of several addresses, it takes the first that is an IPv4 one, or else the first.
    ///
    /// `private_data` holds up to 56 bytes, and arrives padded with zeros. If the server refuses,
    /// the queue pair can dial again. When the connection ends, from either side or with the
    /// peer's process, the queue pair's requests come back [flushed](crate::Error::is_flushed).
    pub fn dial(&mut self, address: impl ToSocketAddrs, private_data: &[u8]) -> Result<Vec<u8>> {
        let address = resolved(address.to_socket_addrs())?;
        Negotiation::dial(&mut self.link, address, private_data)?.finish()
    }

    /// Like [`dial`](Self::dial), without blocking the runtime. Cancelling it withdraws the request.
    #[cfg(feature = "tokio")]
    pub async fn dial_async(
        &mut self,
        address: impl tokio::net::ToSocketAddrs,
        private_data: &[u8],
    ) -> Result<Vec<u8>> {
        let address = resolved(tokio::net::lookup_host(address).await)?;
        Negotiation::dial(&mut self.link, address, private_data)?.finish_async().await
    }
}
