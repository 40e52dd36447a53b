//! The access rules that the rows of both route tables name.
//!
//! Each is the key that a caller needs, and the groups in which Triton's flags can restrict the call.

use crate::access::{AccessRule, Api, RequiredKey};

pub const PUBLIC: AccessRule = rule(RequiredKey::None, &[]);
pub const SERVER_HEALTH: AccessRule = rule(RequiredKey::None, &[Api::Health]);

pub const MODEL_HEALTH: AccessRule = rule(RequiredKey::Either, &[Api::Health]);
pub const METADATA: AccessRule = rule(RequiredKey::Either, &[Api::Metadata]);
pub const MODEL_CONFIG: AccessRule = rule(RequiredKey::Either, &[Api::ModelConfig]);
pub const STATISTICS: AccessRule = rule(RequiredKey::Either, &[Api::Statistics]);
pub const REPOSITORY_READ: AccessRule = rule(RequiredKey::Either, &[Api::ModelRepository]);
/// The console's state shows both the statistics and the repository's index.
pub const CONSOLE_STATE: AccessRule =
    rule(RequiredKey::Either, &[Api::Statistics, Api::ModelRepository]);

pub const INFERENCE: AccessRule = rule(RequiredKey::Inference, &[Api::Inference]);
pub const SHARED_MEMORY: AccessRule = rule(RequiredKey::Inference, &[Api::SharedMemory]);

pub const REPOSITORY_ADMIN: AccessRule = rule(RequiredKey::Admin, &[Api::ModelRepository]);
pub const LOGGING_ADMIN: AccessRule = rule(RequiredKey::Admin, &[Api::Logging]);
pub const TRACE_ADMIN: AccessRule = rule(RequiredKey::Admin, &[Api::Trace]);

/// A caller must meet this rule to be told that a path does not exist.
pub const UNKNOWN_PATH: AccessRule = METADATA;

const fn rule(key: RequiredKey, apis: &'static [Api]) -> AccessRule {
    AccessRule { key, apis }
}
