//! What stands for a tensor's bytes. Its text is fields of `key=value`, with spaces between, and a
//! reader passes over keys that it does not know.

use std::{fmt, str::FromStr};

use despina_tensor::{Error, Result};

const MAX_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct Descriptor {
    /// `HOST:PORT` of the owner's gRPC service.
    pub address: String,
    /// A name in its certificate, if it takes TLS.
    pub(crate) tls_name: Option<String>,
    pub byte_size: usize,
    pub(crate) owner: u128,
    pub(crate) id: u128,
    pub(crate) home: Home,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Home {
    /// A segment's own id, and which of the tensors that it has held this is.
    Segment {
        serial: u128,
        turn: u64,
    },
    /// A GPU's UUID.
    Device(u128),
    Unknown,
}

impl fmt::Display for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, tls_name, byte_size, owner, id, home } = self;
        write!(f, "address={address} bytes={byte_size} owner={owner:x} id={id:x}")?;
        tls_name.iter().try_for_each(|name| write!(f, " tls={name}"))?;
        match home {
            Home::Segment { serial, turn } => write!(f, " segment={serial:x} turn={turn}"),
            Home::Device(uuid) => write!(f, " gpu={uuid:x}"),
            Home::Unknown => Ok(()),
        }
    }
}

impl FromStr for Descriptor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let field = |key: &str| {
            text.split(' ').find_map(|field| field.strip_prefix(key)?.strip_prefix('='))
        };
        let hex = |key| u128::from_str_radix(field(key)?, 16).ok();
        let segment =
            || Some(Home::Segment { serial: hex("segment")?, turn: field("turn")?.parse().ok()? });
        // Anything more would let a URL's host differ from the one that was checked.
        let is_plain = |address: &&str| {
            address.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte))
        };
        let read = || {
            Some(Self {
                address: field("address").filter(is_plain)?.to_owned(),
                tls_name: field("tls").filter(is_plain).map(str::to_owned),
                byte_size: field("bytes")?.parse().ok()?,
                owner: hex("owner")?,
                id: hex("id")?,
                home: segment().or(hex("gpu").map(Home::Device)).unwrap_or(Home::Unknown),
            })
        };
        (text.len() <= MAX_BYTES).then(read).flatten().ok_or_else(|| {
            Error::invalid(
                "the reference is malformed; pass on the string that its owner gave, unchanged",
            )
        })
    }
}
