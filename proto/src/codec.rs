//! The protobuf codec of both services.
//!
//! Protobuf drops the fields that it does not know, so an option from a newer client would be ignored in silence and
//! the job would run as some other job. This codec refuses such a submission.

use std::marker::PhantomData;

use bytes::Buf;
use prost::{Message, Name};
use prost_reflect::{DynamicMessage, Value};
use tonic::{
    Status,
    codec::{Codec, DecodeBuf, Decoder},
};
use tonic_prost::ProstEncoder;

use crate::{
    schema::{child_key, descriptor},
    v1::SubmitJobRequest,
};

/// Encodes `T` and decodes `U`.
pub struct StrictCodec<T, U>(PhantomData<(T, U)>);

impl<T, U> Default for StrictCodec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: Message + 'static, U: Message + Name + Default + 'static> Codec for StrictCodec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::default()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<T, U: Message + Name + Default> Decoder for StrictCodec<T, U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        let malformed = |error: prost::DecodeError| Status::invalid_argument(error.to_string());
        let bytes = buffer.copy_to_bytes(buffer.remaining());
        if U::NAME == SubmitJobRequest::NAME {
            refuse_unknown(&DynamicMessage::decode(descriptor::<U>(), bytes.clone()).map_err(malformed)?, "request")?;
        }
        U::decode(bytes).map(Some).map_err(malformed)
    }
}

fn refuse_unknown(message: &DynamicMessage, key: &str) -> Result<(), Status> {
    if let Some(field) = message.unknown_fields().next() {
        return Err(Status::invalid_argument(format!(
            "`{key}` has a field numbered {} that kshot {} does not know; use a client of the same release",
            field.number(),
            crate::VERSION
        )));
    }
    message.fields().try_for_each(|(field, value)| match value {
        Value::Message(inner) => refuse_unknown(inner, &child_key(key, field.name())),
        _ => Ok(()),
    })
}
