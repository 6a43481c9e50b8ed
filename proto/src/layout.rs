//! Where each tensor lies in a model's flat buffer.

use std::ops::Range;

use crate::v1::{Findings, Layout, Mlp, Network, Role, TensorSlot, network::Kind};

impl TensorSlot {
    pub fn elements(&self) -> usize {
        self.shape.iter().map(|&side| side as usize).product()
    }

    /// For a shape that has come from outside.
    pub fn checked_elements(&self) -> Option<u32> {
        self.shape.iter().try_fold(1_u32, |size, &side| size.checked_mul(side))
    }

    /// Whether the features depend on it.
    pub fn is_backbone(&self) -> bool {
        self.name.trim_start_matches("transform.").starts_with("backbone.")
    }

    /// The start of its name, up to the first number: `block2`, `encoder.layer.7`, or with no number `stem`.
    fn layer(&self) -> &str {
        let name = self.name.trim_start_matches("transform.").trim_start_matches("backbone.");
        let mut ends = name.match_indices('.').map(|(at, _)| &name[..at]);
        ends.clone().find(|start| start.ends_with(|c: char| c.is_ascii_digit())).or(ends.next()).unwrap_or(name)
    }

    /// Whether it belongs to learned dropout.
    pub fn is_dropout(&self) -> bool {
        self.name.contains(".dropout.")
    }

    pub fn is_enlargement(&self) -> bool {
        self.name.starts_with("enlarge.")
    }

    /// What it is called in an ensemble's `member`, counting from 0.
    pub fn name_in(&self, member: usize) -> String {
        self.name.replacen("backbone.", &format!("backbone.member{}.", member + 1), 1)
    }

    /// Whether it is the square matrix that follows a layer of a T-net.
    pub fn is_transform(&self) -> bool {
        self.name.starts_with("transform.")
    }
}

impl Network {
    /// Whether it has no tensors, and its features are its input.
    pub fn is_identity(&self) -> bool {
        matches!(self.kind, Some(Kind::Mlp(Mlp { layers: Some(0), .. })))
    }
}

impl Layout {
    /// The length of the flat buffer.
    pub fn elements(&self) -> usize {
        self.tensors.iter().map(TensorSlot::elements).sum()
    }

    /// The backbone's layers, which come first. Each has its name, and how many tensors there are up to its end.
    pub fn layers(&self) -> Vec<(String, usize)> {
        let backbone = &self.tensors[..self.tensors.iter().take_while(|slot| slot.is_backbone()).count()];
        let count = |end: &mut usize, layer: &[TensorSlot]| {
            *end += layer.len();
            Some((layer[0].layer().to_owned(), *end))
        };
        backbone.chunk_by(|a, b| a.layer() == b.layer()).scan(0, count).collect()
    }

    /// The part of it that is the backbone's first `layers`.
    pub fn of_layers(&self, layers: usize) -> Self {
        let end = self.layers().iter().take(layers).next_back().map_or(0, |layer| layer.1);
        Self { tensors: self.tensors[..end].to_vec() }
    }

    /// Each tensor with its range of the flat buffer.
    pub fn slots(&self) -> impl Iterator<Item = (&TensorSlot, Range<usize>)> {
        self.tensors.iter().scan(0, |end, slot| {
            let start = *end;
            *end += slot.elements();
            Some((slot, start..*end))
        })
    }

    /// The ranges of the tensors that have `role`.
    pub fn ranges(&self, role: Role) -> impl Iterator<Item = Range<usize>> {
        self.slots().filter(move |(slot, _)| slot.role() == role).map(|(_, range)| range)
    }
}

impl Findings {
    /// How many values a routine that gave these has, unless that is too many to count.
    pub fn routine_values(&self) -> Option<usize> {
        let tensors = self.stages.iter().flat_map(|stage| &stage.layout).flat_map(|layout| &layout.tensors);
        let matrices = self.sizes.iter().map(|size| size.rows.checked_mul(size.columns));
        tensors.map(TensorSlot::checked_elements).chain(matrices).map(|size| Some(size? as usize)).sum()
    }
}
