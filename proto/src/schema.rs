//! Reflection over the `.proto` files.

use std::sync::LazyLock;

use prost::{Message, Name};
use prost_reflect::{DescriptorPool, DynamicMessage, FieldDescriptor, MessageDescriptor};

use crate::v1::Rule;

/// The encoded `FileDescriptorSet` of the whole API.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

static POOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).expect("the build script wrote valid descriptors"));

pub fn descriptor<M: Name>() -> MessageDescriptor {
    POOL.get_message_by_name(&M::full_name()).expect("every generated type has a descriptor")
}

pub fn to_dynamic<M: Message + Name>(message: &M) -> DynamicMessage {
    let mut dynamic = DynamicMessage::new(descriptor::<M>());
    dynamic.transcode_from(message).expect("a message fits its own descriptor");
    dynamic
}

pub fn from_dynamic<M: Message + Default>(message: &DynamicMessage) -> M {
    message.transcode_to().expect("a message fits its own descriptor")
}

pub fn rule(field: &FieldDescriptor) -> Rule {
    let extension = POOL.get_extension_by_name("kshot.v1.rule").expect("rule.proto declares it");
    field.options().get_extension(&extension).as_message().map(from_dynamic).unwrap_or_default()
}

/// The dotted name of the key `name` inside the table `parent`.
pub fn child_key(parent: &str, name: &str) -> String {
    if parent.is_empty() { name.to_owned() } else { format!("{parent}.{name}") }
}
