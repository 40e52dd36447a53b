//! The text that stands for a tensor's bytes in a request or a response.
//!
//! It is `key=value` fields with spaces between them, such as `address=HOST:PORT bytes=N owner=HEX
//! id=HEX segment=HEX turn=N`. A reader skips the keys that it does not know. Released clients read
//! this format, so its keys cannot change.

use std::{fmt, str::FromStr};

use despina_tensor::{Error, Result};

/// The length of the longest descriptor that is parsed.
const MAX_BYTES: usize = 1024;

/// Everything that a receiver needs to take one tensor from its owner.
#[derive(Clone, Debug, PartialEq)]
pub struct Descriptor {
    /// The `HOST:PORT` of the owner's gRPC service.
    pub address: String,
    /// A name in the owner's certificate, if its service uses TLS.
    pub(crate) tls_name: Option<String>,
    pub byte_size: usize,
    /// The owner's random id, which also names its handover socket.
    pub(crate) owner: u128,
    /// The tensor's random id. Whoever knows it may take the tensor.
    pub(crate) id: u128,
    pub(crate) location: Location,
}

/// Where the owner keeps a tensor, which tells a receiver whether it might share the memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Location {
    /// The tensor is in a shared-memory segment. `serial` identifies the segment, and `turn` tells
    /// this tensor from the others that the segment holds over time.
    Segment { serial: u128, turn: u64 },
    /// The tensor is on the GPU with this UUID.
    Device(u128),
    /// The tensor is in a staging buffer on a GPU. `serial` identifies the buffer, which begins with
    /// `seal` for as long as it holds this tensor. A reader that lacks these keys fetches a stream.
    Staged { serial: u128, seal: u128 },
    /// The tensor can only be fetched as a stream.
    Unknown,
}

impl fmt::Display for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, tls_name, byte_size, owner, id, location } = self;
        write!(f, "address={address} bytes={byte_size} owner={owner:x} id={id:x}")?;
        if let Some(name) = tls_name {
            write!(f, " tls={name}")?;
        }
        match location {
            Location::Segment { serial, turn } => write!(f, " segment={serial:x} turn={turn}"),
            Location::Device(uuid) => write!(f, " gpu={uuid:x}"),
            Location::Staged { serial, seal } => write!(f, " staging={serial:x} seal={seal:x}"),
            Location::Unknown => Ok(()),
        }
    }
}

impl FromStr for Descriptor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).ok_or_else(|| {
            Error::invalid(
                "the reference is malformed; pass on the string that its owner gave, unchanged",
            )
        })
    }
}

impl Descriptor {
    /// Returns the error for an owner that has only, or as many as, `found` bytes.
    pub(crate) fn wrong_size(&self, found: usize) -> Error {
        Error::invalid(format!(
            "the reference claims {} bytes, but its owner has {found}",
            self.byte_size
        ))
    }

    fn parse(text: &str) -> Option<Self> {
        if text.len() > MAX_BYTES {
            return None;
        }
        let field = |key: &str| {
            text.split(' ').find_map(|field| field.strip_prefix(key)?.strip_prefix('='))
        };
        let hex = |key| u128::from_str_radix(field(key)?, 16).ok();
        let segment = || {
            Some(Location::Segment { serial: hex("segment")?, turn: field("turn")?.parse().ok()? })
        };
        let on_gpu = || hex("gpu").map(Location::Device);
        let staged = || Some(Location::Staged { serial: hex("staging")?, seal: hex("seal")? });
        // With any other character, such as `@` or `/`, the host of a URL that is made from the
        // address could differ from the host that was checked.
        let is_plain = |address: &&str| {
            address.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte))
        };
        Some(Self {
            address: field("address").filter(is_plain)?.to_owned(),
            tls_name: field("tls").filter(is_plain).map(str::to_owned),
            byte_size: field("bytes")?.parse().ok()?,
            owner: hex("owner")?,
            id: hex("id")?,
            location: segment().or_else(on_gpu).or_else(staged).unwrap_or(Location::Unknown),
        })
    }
}
