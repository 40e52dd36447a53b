//! tonic's protobuf codec, with buffers that start small and a look at a large request before it
//! is decoded.

use std::{
    any::{Any, TypeId},
    marker::PhantomData,
};

use prost::{
    DecodeError, Message,
    bytes::{Buf, Bytes},
    encoding::{self, DecodeContext},
};
use tonic::{
    Status,
    codec::{BufferSettings, DecodeBuf},
};
use tonic_prost::{ProstDecoder, ProstEncoder};

use crate::ModelInferRequest;

// Two bytes on the wire can decode to hundreds in memory, so a message's size is no limit on its
// cost. Only `raw_input_contents` is taken as it is.
pub const SMALL_BYTES: usize = 16 << 10;
const MAX_FIELDS: usize = 1 << 17;
const MAX_DECODED_BYTES: usize = 128 << 20;
const RAW_INPUT_CONTENTS: u32 = 7;

/// tonic's default takes 8 KiB each way for every call. A larger message reserves its own size.
fn settings() -> BufferSettings {
    BufferSettings::new(512, 32 << 10)
}

pub struct Codec<Sent, Received>(PhantomData<(Sent, Received)>);

impl<Sent, Received> Default for Codec<Sent, Received> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Sent, Received> tonic::codec::Codec for Codec<Sent, Received>
where
    Sent: Message + Send + 'static,
    Received: Message + Default + Send + 'static,
{
    type Encode = Sent;
    type Decode = Received;
    type Encoder = ProstEncoder<Sent>;
    type Decoder = Decoder<Received>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(settings())
    }

    fn decoder(&mut self) -> Self::Decoder {
        Decoder(ProstDecoder::new(settings()))
    }
}

pub struct Decoder<T>(ProstDecoder<T>);

impl<T: Message + Default + 'static> tonic::codec::Decoder for Decoder<T> {
    type Item = T;
    type Error = Status;

    fn decode(&mut self, wire: &mut DecodeBuf<'_>) -> Result<Option<T>, Status> {
        let byte_size = wire.remaining();
        if byte_size <= SMALL_BYTES || TypeId::of::<T>() != TypeId::of::<ModelInferRequest>() {
            return self.0.decode(wire);
        }
        let (fields, raw_bytes) =
            survey(wire.chunk()).map_err(|error| Status::invalid_argument(error.to_string()))?;
        if fields > MAX_FIELDS {
            return Err(Status::invalid_argument(format!(
                "a request may have at most {MAX_FIELDS} tensors, contents and parameters in all"
            )));
        }
        if byte_size - raw_bytes > MAX_DECODED_BYTES {
            return Err(Status::invalid_argument(format!(
                "a request may have {MAX_DECODED_BYTES} bytes outside raw_input_contents, not {}; send its tensors there",
                byte_size - raw_bytes
            )));
        }
        let mut message = self.0.decode(wire)?;
        // A few queued bytes, which count, must not keep alive a large message, which does not.
        if let Some(Some(request)) =
            (&mut message as &mut dyn Any).downcast_mut::<Option<ModelInferRequest>>()
            && raw_bytes < byte_size / 2
        {
            request
                .raw_input_contents
                .iter_mut()
                .for_each(|raw| *raw = Bytes::copy_from_slice(raw));
        }
        Ok(message)
    }

    fn buffer_settings(&self) -> BufferSettings {
        settings()
    }
}

/// Counts a request's top-level fields, up to just past the limit, and the bytes of its raw tensors.
fn survey(mut wire: &[u8]) -> Result<(usize, usize), DecodeError> {
    let (mut fields, mut raw_bytes) = (0, 0);
    while !wire.is_empty() && fields <= MAX_FIELDS {
        let (number, kind) = encoding::decode_key(&mut wire)?;
        let before = wire.len();
        encoding::skip_field(kind, number, &mut wire, DecodeContext::default())?;
        fields += 1;
        raw_bytes += if number == RAW_INPUT_CONTENTS { before - wire.len() } else { 0 };
    }
    Ok((fields, raw_bytes))
}
