//! The two results of checking a caller's key: what the caller has proved, or why it is refused.
//!
//! `despina-net` does the checking. Each frontend writes a refusal in its own error envelope.

use despina_tensor::ErrorCode;
use http::{HeaderName, StatusCode};

/// What a caller has proved with its API key.
#[derive(Clone, Copy, Default)]
pub struct Credential {
    /// The SHA-256 digest of the caller's key, if that is a valid key for inference.
    pub inference_key: Option<[u8; 32]>,
    /// Whether the caller's key is a valid key for administration.
    pub is_admin: bool,
    /// Whether the server has any key of either kind.
    pub server_has_keys: bool,
}

/// The reason why a caller may not make a call.
pub enum Refusal {
    /// The caller sent no key, or a key that the server does not have.
    NoKey,
    /// The call needs an admin key, and the caller sent a key for inference.
    NeedsAdminKey,
    /// The call needs a key for inference, and the caller sent an admin key.
    NeedsInferenceKey,
    /// The call belongs to a restricted API, and this header was missing or wrong.
    Restricted(HeaderName),
    /// The call is refused for another reason, which the text explains.
    Denied(String),
}

impl Refusal {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::NoKey => StatusCode::UNAUTHORIZED,
            _ => StatusCode::FORBIDDEN,
        }
    }

    pub fn code(&self) -> ErrorCode {
        match self {
            Self::NoKey => ErrorCode::InvalidApiKey,
            _ => ErrorCode::PermissionDenied,
        }
    }

    pub fn message(&self) -> String {
        match self {
            Self::NoKey => {
                "the API key is missing or wrong; send it in the header 'Authorization: Bearer KEY'"
                    .into()
            }
            Self::NeedsAdminKey => {
                "this call changes the server, and the key is for inference; send an --admin-key"
                    .into()
            }
            Self::NeedsInferenceKey => "the key is for administration; send an --api-key".into(),
            Self::Restricted(header) => {
                format!("This API is restricted, expecting header '{header}'")
            }
            Self::Denied(reason) => reason.clone(),
        }
    }
}
