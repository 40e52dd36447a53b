//! The checks that the fuzzers run. Each states what must hold for one parser, whatever bytes it is
//! given. `tests/fuzz_seeds.rs` runs them on the files in `seeds/`.

use std::io::Write;

pub use despina_chat::fuzzing::tool_calls;
pub use despina_cluster::fuzzing::cluster_messages;
use despina_core::config::{self, ConfigDraft};
use despina_models::{Checkpoint, Metadata};
pub use despina_python::fuzzing::python_channel;
use despina_tensor::{Buffer, DataType, Shape, Tensor, strings};
pub use despina_v2::fuzzing::http_tensors;

/// Parses a model config as text and as JSON. Whatever parses can be checked, and can be shown both
/// as it was written and as it is served.
pub fn config_text(data: &[u8]) {
    let from_json = ConfigDraft::from_json("", &String::from_utf8_lossy(data));
    let from_text = ConfigDraft::from_text("", data);
    for mut draft in [from_text, from_json].into_iter().flatten() {
        assert!(config::to_written_json(&draft.config).is_object());
        config::check_as_written(&mut draft);
        if !draft.has_errors() {
            config::check_completed(&mut draft);
        }
        assert!(config::to_served_json(&draft.config).is_object());
    }
}

/// Reads a count, and then a BYTES tensor of that many strings. A tensor that is accepted must be
/// the same after it is encoded again, and after it is split and joined.
pub fn bytes_framing(data: &[u8]) {
    let Some((&count, bytes)) = data.split_first() else { return };
    let shape = Shape::new([usize::from(count)]).expect("the count is under 256");
    let Ok(mut tensor) = Tensor::new(DataType::Bytes, shape, Buffer::from(bytes.to_vec())) else {
        return;
    };
    let encoded =
        Tensor::of_strings(strings::elements(bytes)).expect("each string has been in a tensor");
    assert_eq!(encoded.shape(), tensor.shape());
    assert_eq!(encoded.buffer().to_bytes(), bytes);
    let first_half =
        tensor.split_rows(usize::from(count / 2)).expect("the tensor has that many rows");
    let joined =
        Tensor::join([&first_half, &tensor].into_iter()).expect("the halves were one tensor");
    assert_eq!(joined.buffer().to_bytes(), bytes);
}

/// Parses a GGUF file. If the file opens, all its weights can be read, and checking them against
/// its spec does not panic.
pub fn gguf(data: &[u8]) {
    let mut file = tempfile::NamedTempFile::new().expect("TMPDIR can be written");
    file.write_all(data).expect("TMPDIR has room");
    if let Ok(checkpoint) = Checkpoint::open(file.path()) {
        assert!(Metadata::read_gguf(file.path()).is_ok());
        assert!(checkpoint.tensors.digest(&checkpoint.spec).is_ok());
        drop(checkpoint.resolve());
    }
}
