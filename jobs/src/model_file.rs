//! `model.safetensors`: named tensors, and a card that says what network they belong to.

use std::collections::HashMap;

use kshot_proto::{
    document::{from_json, to_json},
    v1::{Layout, ModelCard},
};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use sha2::{Digest, Sha256};

pub const MODEL_FILE: &str = "model.safetensors";
/// The only key, since several would be written in no fixed order.
const CARD_KEY: &str = "kshot";
const FORMAT: u32 = 1;

/// Each of the `parts` is a layout and its flat weights.
pub fn encode(card: ModelCard, parts: &[(&Layout, &[f32])]) -> Vec<u8> {
    let tensors = parts.iter().flat_map(|&(layout, weights)| {
        layout.slots().map(move |(slot, range)| {
            let shape = slot.shape.iter().map(|&side| side as usize).collect();
            let view = TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(&weights[range]));
            (slot.name.as_str(), view.expect("a slot's range has the size of its shape"))
        })
    });
    let metadata = HashMap::from([(CARD_KEY.to_owned(), to_json(&ModelCard { format: FORMAT, ..card }).to_string())]);
    safetensors::serialize(tensors, Some(metadata)).expect("the views are valid")
}

/// `None` for a file that kshot did not write. Refuses one that is damaged, or of a later format.
pub fn card(file: &[u8]) -> Result<Option<ModelCard>, Box<dyn std::error::Error>> {
    let (_, header) = SafeTensors::read_metadata(file)?;
    let Some(text) = header.metadata().as_ref().and_then(|metadata| metadata.get(CARD_KEY)) else { return Ok(None) };
    let card: serde_json::Value = serde_json::from_str(text)?;
    if card["format"] != FORMAT {
        return Err(format!("it is of format {}, which needs a later kshot", card["format"]).into());
    }
    Ok(Some(from_json(&card)?))
}

/// The `weights_sha256` of a result, over these buffers one after the other.
pub fn sha256<'a>(buffers: impl IntoIterator<Item = &'a [f32]>) -> String {
    let update = |hash: Sha256, buffer| hash.chain_update(bytemuck::cast_slice::<f32, u8>(buffer));
    hex::encode(buffers.into_iter().fold(Sha256::new(), update).finalize())
}
