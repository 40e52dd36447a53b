//! How much memory requests may make ONNX models use.

use despina_core::Named;
use despina_tensor::{DataType, Error, Result};

pub const WORKING_BYTES_KEY: &str = "max-working-bytes";
pub const STRING_COUNT_KEY: &str = "max-string-count";

/// ONNX Runtime holds each element of a BYTES tensor as a `std::string`, which is this large when empty.
const STRING_BYTES: usize = 32;

#[derive(Clone, Copy)]
pub struct Limits {
    /// For the tensors that the runs of all models compute, together.
    pub working_bytes: usize,
    /// For the elements of one run's BYTES inputs.
    pub string_count: usize,
}

impl Limits {
    pub const DEFAULT: Self = Self { working_bytes: 4 << 30, string_count: 1 << 21 };

    /// Refuses inputs that cost far more than their bytes. Gives what a copy of their strings takes.
    pub fn admit(&self, inputs: &[Named]) -> Result<usize> {
        let mut string_count = 0;
        let mut string_bytes = 0;
        for Named { name, tensor } in inputs {
            if tensor.buffer().is_empty() {
                // An operator that drops the empty axis fills all the others, and some loop over them.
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
                flag(STRING_COUNT_KEY)
            )));
        }
        Ok(string_bytes + string_count * STRING_BYTES)
    }

    /// Completes a sentence such as "the request needs".
    pub fn more_than_working_bytes(&self) -> String {
        format!(
            "more than the {} bytes of working memory that ONNX models have; ask for less, or raise {}",
            self.working_bytes,
            flag(WORKING_BYTES_KEY)
        )
    }
}

pub fn flag(key: &str) -> String {
    format!("--backend-config={},{key}", crate::NAME)
}
