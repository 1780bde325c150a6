//! Rules most paths out by their spelling alone.
//!
//! Every path that a program uses comes here, perhaps from a signal handler. So nothing here
//! allocates, locks or makes a system call, and the first component usually decides.

/// The PCI domain that our devices have to themselves.
pub(super) const PCI_DOMAIN: &str = "00ad";

/// Whether `path`, from some directory, could lead into a directory that we add.
#[inline(always)]
pub fn may_enter(path: &[u8]) -> bool {
    let (mut rest, mut is_on_the_way) = (path, false);
    // Each name on the way is matched in place, which is several times faster than splitting.
    loop {
        (rest, is_on_the_way) = match rest {
            [b'/' | b'.', rest @ ..] => (rest, is_on_the_way),
            [b's', b'y', b's', b'/', rest @ ..]
            | [b'd', b'e', b'v', b'/', rest @ ..]
            | [b'b', b'u', b's', b'/', rest @ ..]
            | [b'p', b'c', b'i', b'/', rest @ ..]
            | [b'c', b'l', b'a', b's', b's', b'/', rest @ ..]
            | [b'd', b'e', b'v', b'i', b'c', b'e', b's', b'/', rest @ ..]
            | [b'd', b'r', b'i', b'v', b'e', b'r', b's', b'/', rest @ ..] => (rest, true),
            _ => break,
        };
    }
    let may_be_added = matches!(
        rest,
        [b'i', b'n' | b'r', ..]
            | [b'p', b'c', ..]
            | [b'0', b'0', ..]
            | [b'm', b'l', ..]
            | [b'e', b'f', ..]
            | [b'b', b'n', ..]
            | [b'q', b'e', ..]
    );
    may_be_added && components(rest).next().is_some_and(is_added) || is_on_the_way && returns(rest)
}

/// Whether a path comes back from a directory of the machine's, to one that we add.
fn returns(path: &[u8]) -> bool {
    let mut rest = path;
    while let [_, after @ ..] = rest {
        if let [b'/', b'.', b'.', b'/', ..] = rest {
            return components(after).any(is_added);
        }
        rest = after;
    }
    false
}

/// Whether `path`, from some directory, could name one of the machine's to which we add.
pub fn may_list(path: &[u8]) -> bool {
    components(path).all(|name| is_shared(name) || name == b"..")
}

#[inline]
fn components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(name, [] | [b'.']))
}

#[inline]
fn is_shared(name: &[u8]) -> bool {
    matches!(name, b"sys" | b"dev" | b"class" | b"devices" | b"bus" | b"pci" | b"drivers")
}

#[inline]
fn is_added(name: &[u8]) -> bool {
    let address = name.strip_prefix(b"pci").unwrap_or(name);
    name.starts_with(b"infiniband")
        || address.strip_prefix(PCI_DOMAIN.as_bytes()).is_some_and(|rest| rest.starts_with(b":"))
        || matches!(name, b"mlx5_core" | b"efa" | b"bnxt_re" | b"irdma" | b"qedr")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_way_in_is_known_however_it_is_spelt() {
        for path in [
            "//sys/./class//infiniband_verbs/abi_version",
            "/sys/class/net/../infiniband",
            "/sys/class/infiniband/../net",
            "../class/infiniband/",
            "00ad:10:00.0/vendor",
        ] {
            assert!(may_enter(path.as_bytes()), "{path}");
        }
    }

    #[test]
    fn other_paths_are_ruled_out() {
        for path in [
            "",
            "/sys/class",
            "/dev/null",
            "/dev/shm/infiniband",
            "/usr/include/infiniband/verbs.h",
            "../include/infiniband/verbs.h",
            "/sys/bus/pci/devices/0000:00:00.0",
        ] {
            assert!(!may_enter(path.as_bytes()), "{path}");
        }
    }
}
