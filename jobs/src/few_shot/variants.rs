//! Other ways to use a model's weights, which are tested beside it.

use kshot_proto::{
    Object,
    spec::FewShotSpec,
    v1::{Layout, ModelSpec},
};

pub struct Variant {
    pub name: String,
    pub model: ModelSpec,
}

impl Variant {
    /// Each member of an ensemble alone, and the `model` of `spec` with no larger support set.
    pub fn all_of(spec: &FewShotSpec, model: &ModelSpec) -> Vec<Self> {
        let mut sets = ["data".to_owned()].into_iter().chain(spec.other_sets().map(|(table, _)| table));
        let member = |member: u32| {
            // Those of an earlier run may be of other sets.
            let set = sets.next().filter(|_| spec.pretrain.is_some()).map(|table| format!(", of `{table}`"));
            Self {
                name: format!("member {}{}", member + 1, set.unwrap_or_default()),
                model: ModelSpec { member: Some(member), ..model.clone() },
            }
        };
        let plain = model.enlarge.map(|enlarge| {
            let unlabelled = model.unlabelled && enlarge.pseudo_labels() == 0;
            Self {
                name: "without `enlarge`".to_owned(),
                model: ModelSpec { enlarge: None, unlabelled, ..model.clone() },
            }
        });
        (0..spec.taeml().map_or(0, |_| model.members())).map(member).chain(plain).collect()
    }

    /// Its part of the model's `weights`, in whose `layout` the tensors of `enlarge` come last.
    pub fn weights(&self, layout: &Layout, weights: &Object) -> Object {
        match layout.slots().find(|(slot, _)| slot.is_enlargement() && self.model.enlarge.is_none()) {
            Some((_, unused)) => Object::from_floats(weights.floats()[..unused.start].to_vec()),
            None => weights.clone(),
        }
    }
}
