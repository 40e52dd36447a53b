//! The files that a model is loaded from: whether they are complete, whether they have changed, and
//! what they hold.
//!
//! | File | Answers |
//! |---|---|
//! | [`layout`] | What does this name in a model's folder mean? |
//! | [`listing`] | What is under this path? |
//! | [`fingerprint`] | Has anything under this path changed? |
//! | [`writers`], with [`lease`] and [`extents`] | Is this file still being written? |
//! | [`loaded`], with [`late`] | What was this version loaded from? |
//! | [`prefix`] | What are the first bytes of this data file? |

mod extents;
mod fingerprint;
mod late;
pub(crate) mod layout;
mod lease;
mod listing;
mod loaded;
mod prefix;
mod writers;

pub(crate) use self::{
    fingerprint::{TreeFingerprint, TreeOrigin, TreeScope},
    loaded::{LoadedFiles, WrittenConfig},
    prefix::read_prefix,
    writers::UnwrittenParts,
};
pub use self::{
    late::LateFiles,
    layout::{is_incidental, is_log},
    listing::{Entry, FileListing, FileStamp, Kind},
};
