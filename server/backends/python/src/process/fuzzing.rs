//! The entry point through which `fuzz/` tests the decoding of a worker's frames.

use despina_tensor::Buffer;

use super::{MessageId, messages::WorkerMessage};
use crate::{arena::Arena, wire::ReceivedFrame};

/// Decodes `data` as a message from a worker process, and checks that its tensors can be read.
pub fn python_channel(data: &[u8]) {
    thread_local! {
        static ARENA: Arena = Arena::new().expect("there is room for an arena");
    }
    let bytes = to_frame(data);
    ARENA.with(|arena| {
        let read = ReceivedFrame::read::<(MessageId, WorkerMessage)>(&mut &bytes[..], arena);
        let Ok(((_, message), frame)) = read else { return };
        let tensors = match message {
            WorkerMessage::Respond { response: Some(response), .. } => {
                frame.decode_response(response).map(|response| response.outputs)
            }
            WorkerMessage::Infer { request, .. } => {
                frame.decode_request(*request).map(|(request, _)| request.inputs)
            }
            WorkerMessage::Load { files, .. } => frame.decode_tensors(files),
            _ => Ok(Vec::new()),
        };
        // The last byte of each tensor in the arena must lie inside what was mapped.
        for buffer in tensors.iter().flatten().map(|named| named.tensor.buffer()) {
            if let Buffer::Shared(lease) = buffer {
                let last_byte = lease.slice(buffer.len().saturating_sub(1)..buffer.len());
                assert!(Buffer::Shared(last_byte).to_bytes().len() <= 1);
            }
        }
        drop(frame);
        arena.take_released();
    });
}

/// A fuzzer seldom guesses a frame's two sizes. So input whose first zero byte comes after the place
/// of those sizes is split there into a header and a blob, and is given the right sizes.
fn to_frame(data: &[u8]) -> Vec<u8> {
    let first_zero = data.iter().position(|&byte| byte == 0);
    let Some(split) = first_zero.filter(|&index| index > 8) else { return data.to_vec() };
    let header = &data[..split];
    let blob = &data[split + 1..];
    let sizes = [header.len(), blob.len()].map(|size| (size as u32).to_le_bytes());
    [sizes.as_flattened(), header, blob].concat()
}
