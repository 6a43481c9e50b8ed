//! Content-addressed values: weights and shards of data.

use std::{fmt, sync::Arc};

use bytes::Bytes;

use crate::v1::ObjectRef;

/// The BLAKE3 hash of an object's bytes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId([u8; 32]);

impl ObjectId {
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }

    /// `None` unless `bytes` has the length of a hash.
    pub fn from_wire(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }

    pub fn to_wire(self) -> Bytes {
        Bytes::copy_from_slice(&self.0)
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Immutable bytes and their hash. Clones share the bytes, which are freed with the last of them.
#[derive(Clone)]
pub struct Object {
    id: ObjectId,
    size: usize,
    content: Content,
}

#[derive(Clone)]
enum Content {
    Floats(Arc<Vec<f32>>),
    Lasting(Arc<dyn Fn() -> Bytes + Send + Sync>),
}

impl Object {
    /// Data that many tasks will read, which is kept on disk. `read` gives `bytes` again.
    pub fn lasting(bytes: &[u8], read: impl Fn() -> Bytes + Send + Sync + 'static) -> Self {
        Self { id: ObjectId::of(bytes), size: bytes.len(), content: Content::Lasting(Arc::new(read)) }
    }

    /// One version of a model's weights.
    pub fn from_floats(values: Vec<f32>) -> Self {
        let bytes = bytemuck::cast_slice(&values);
        Self { id: ObjectId::of(bytes), size: bytes.len(), content: Content::Floats(Arc::new(values)) }
    }

    /// The bytes of `values`, without a copy.
    pub fn float_bytes(values: Arc<Vec<f32>>) -> Bytes {
        struct Floats(Arc<Vec<f32>>);
        impl AsRef<[u8]> for Floats {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice(&self.0)
            }
        }
        Bytes::from_owner(Floats(values))
    }

    pub fn id(&self) -> ObjectId {
        self.id
    }

    pub fn bytes(&self) -> Bytes {
        match &self.content {
            Content::Floats(values) => Self::float_bytes(values.clone()),
            Content::Lasting(read) => read(),
        }
    }

    /// The values of an object made by [`Self::from_floats`]. Data has none.
    pub fn floats(&self) -> &[f32] {
        match &self.content {
            Content::Floats(values) => values,
            Content::Lasting(_) => &[],
        }
    }

    /// How a task names this object.
    pub fn reference(&self) -> ObjectRef {
        ObjectRef {
            id: self.id.to_wire(),
            size: self.size as u64,
            lasting: matches!(self.content, Content::Lasting(_)),
        }
    }
}

impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Object({}, {} bytes)", self.id, self.size)
    }
}
