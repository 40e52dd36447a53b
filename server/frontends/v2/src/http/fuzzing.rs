//! What `fuzz/` runs.

use bytes::Bytes;

use super::{request, tensor_from_json, tensor_to_json};

/// A body, with a zero byte where its JSON ends. A tensor that is read comes back through JSON unchanged.
pub fn http_tensors(data: &[u8]) {
    let mut parts = data.splitn(2, |&byte| byte == 0);
    let (json, tail) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let Ok((request, _)) = request::decode(None, json, Bytes::copy_from_slice(tail)) else {
        return;
    };
    for tensor in request.inputs.into_iter().map(|input| input.tensor) {
        let Ok(written) = tensor_to_json(&tensor) else { continue };
        let (data_type, shape) = (tensor.data_type(), tensor.shape());
        let bytes = tensor_from_json(&written, data_type, shape).expect("we read what we write");
        let again = despina_tensor::Tensor::new(data_type, shape.clone(), bytes).expect("it fits");
        assert_eq!(tensor_to_json(&again), Ok(written));
    }
}
