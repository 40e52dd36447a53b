//! What `fuzz/` runs.

use super::services::Message;
use crate::{arena::Arena, wire::Frame};

/// A frame from a worker. With a zero byte in it that is not at its start, it is a head and a blob,
/// and gets the right sizes.
pub fn python_channel(data: &[u8]) {
    thread_local! {
        static ARENA: Arena = Arena::new().expect("there is room for an arena");
    }
    let framed = match data.iter().position(|&byte| byte == 0).filter(|&at| at > 8) {
        Some(at) => {
            let sizes = [at, data.len() - at - 1].map(|size| (size as u32).to_le_bytes());
            [sizes.as_flattened(), &data[..at], &data[at + 1..]].concat()
        }
        None => data.to_vec(),
    };
    ARENA.with(|arena| {
        let Ok(((_, message), frame)) = Frame::read::<(u64, Message)>(&mut &framed[..], arena)
        else {
            return;
        };
        let tensors = match message {
            Message::Respond(_, Some(response), _) => frame.response(response).map(|it| it.outputs),
            Message::Infer(.., request) => frame.request(*request).map(|it| it.0.inputs),
            Message::Load(.., files) => frame.tensors(files),
            _ => Ok(Vec::new()),
        };
        // Its last byte must lie inside what was mapped.
        for buffer in tensors.iter().flatten().map(|it| it.tensor.buffer()) {
            if let despina_tensor::Buffer::Shared(lease) = buffer {
                let last = lease.slice(buffer.len().saturating_sub(1)..buffer.len());
                assert!(despina_tensor::Buffer::Shared(last).to_bytes().len() <= 1);
            }
        }
        drop(frame);
        arena.take_returned();
    });
}
