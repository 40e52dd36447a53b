//! The entry point through which `fuzz/` exercises the parser of HTTP inference bodies.

use bytes::Bytes;

use super::{request, tensor_from_json, tensor_to_json};

/// Parses `data` as a body that has a zero byte where its JSON ends. Asserts that each tensor that
/// is read survives a round trip through JSON.
pub fn http_tensors(data: &[u8]) {
    let mut parts = data.splitn(2, |&byte| byte == 0);
    let json = parts.next().unwrap_or_default();
    let tail = parts.next().unwrap_or_default();
    let Ok((request, _)) = request::decode(None, json, Bytes::copy_from_slice(tail)) else {
        return;
    };
    for tensor in request.inputs.into_iter().map(|input| input.tensor) {
        let Ok(written) = tensor_to_json(&tensor) else { continue };
        let data_type = tensor.data_type();
        let shape = tensor.shape();
        let bytes = tensor_from_json(&written, data_type, shape).expect("we read what we write");
        let again = despina_tensor::Tensor::new(data_type, shape.clone(), bytes).expect("it fits");
        assert_eq!(tensor_to_json(&again), Ok(written));
    }
}
