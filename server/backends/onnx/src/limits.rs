//! The limits on how much memory requests can make ONNX models use, which both engines apply.

use despina_core::NamedTensor;
use despina_tensor::{DataType, Error, Result};

/// The backend's name in a config, and in `--backend-config`.
pub const BACKEND_NAME: &str = "onnxruntime";
/// The key of `--backend-config` that sets [`MemoryLimits::working_bytes`].
pub const WORKING_BYTES_KEY: &str = "max-working-bytes";
/// The key of `--backend-config` that sets [`MemoryLimits::string_count`].
pub const STRING_COUNT_KEY: &str = "max-string-count";

/// ONNX Runtime holds each element of a BYTES tensor as a `std::string`, which takes this many bytes
/// even when it is empty.
const STRING_OVERHEAD_BYTES: usize = 32;

/// The configured limits.
#[derive(Clone, Copy)]
pub struct MemoryLimits {
    /// The most bytes in the tensors that the runs of all models compute, together.
    pub working_bytes: usize,
    /// The most elements in the BYTES inputs of one run.
    pub string_count: usize,
}

impl MemoryLimits {
    pub const DEFAULT: Self = Self { working_bytes: 4 << 30, string_count: 1 << 21 };

    /// Refuses inputs that would cost far more memory than their own bytes. Otherwise it returns the
    /// number of bytes that ONNX Runtime's copy of their strings will take.
    pub fn check_inputs(&self, inputs: &[NamedTensor]) -> Result<usize> {
        let mut string_count = 0;
        let mut string_bytes = 0;
        for NamedTensor { name, tensor } in inputs {
            if tensor.buffer().is_empty() {
                // A tensor of shape [0, 1 << 40] has no bytes. But an operator that reduces the empty
                // axis must fill the others, and some operators loop over them.
                let extent: usize = tensor.shape().iter().map(|&size| size.max(1)).product();
                if extent > self.working_bytes / size_of::<f32>() {
                    return Err(Error::invalid(format!(
                        "input '{name}' is empty, but the other dimensions of {} span {}",
                        tensor.shape(),
                        self.more_than_working_bytes()
                    )));
                }
            } else if tensor.data_type() == DataType::Bytes {
                string_count += tensor.shape().element_count();
                string_bytes += tensor.buffer().len();
            }
        }
        if string_count > self.string_count {
            return Err(Error::invalid(format!(
                "the inputs hold {string_count} strings, and the limit is {}; send fewer at a time, or raise {}",
                self.string_count,
                backend_flag(STRING_COUNT_KEY)
            )));
        }
        Ok(string_bytes + string_count * STRING_OVERHEAD_BYTES)
    }

    /// Returns the end of an error message that begins with words such as "the request needs".
    pub fn more_than_working_bytes(&self) -> String {
        format!(
            "more than the {} bytes of working memory that ONNX models have; ask for less, or raise {}",
            self.working_bytes,
            backend_flag(WORKING_BYTES_KEY)
        )
    }
}

/// Returns the command-line flag that sets one of the backend's keys, for an error message.
pub fn backend_flag(key: &str) -> String {
    format!("--backend-config={BACKEND_NAME},{key}")
}
