//! The driver's error codes.

use std::ffi::CStr;

macro_rules! statuses {
    ($($variant:ident = $code:literal, $name:literal;)*) => {
        /// A `CUresult` other than success.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Status {
            $($variant = $code,)*
        }

        impl Status {
            pub fn name_of(code: u32) -> Option<&'static CStr> {
                match code {
                    0 => Some(c"CUDA_SUCCESS"),
                    $($code => Some($name),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT";
    PeerAccessUnsupported = 217, c"CUDA_ERROR_PEER_ACCESS_UNSUPPORTED";
    InvalidPtx = 218, c"CUDA_ERROR_INVALID_PTX";
    UnsupportedPtxVersion = 222, c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND";
    IllegalAddress = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS";
    LaunchTimeout = 702, c"CUDA_ERROR_LAUNCH_TIMEOUT";
    IllegalInstruction = 715, c"CUDA_ERROR_ILLEGAL_INSTRUCTION";
    MisalignedAddress = 716, c"CUDA_ERROR_MISALIGNED_ADDRESS";
    LaunchFailed = 719, c"CUDA_ERROR_LAUNCH_FAILED";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED";
}

impl Status {
    /// Says on stderr why a call fails, since a code alone would leave a test's author guessing.
    pub fn because(self, cause: impl std::fmt::Display) -> Self {
        eprintln!("stand-in CUDA driver: {cause}");
        self
    }
}
