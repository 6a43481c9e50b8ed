//! Declaring a model's tensors, and holding their values for a batch of episodes.

use std::{ops::Index, rc::Rc};

use kshot_data::Rng;
use kshot_proto::v1::{DropoutKind, Layout, Role, TensorSlot};
use tch::Tensor;

use crate::{layers::Dropout, noise::Draws};

/// A tensor's place in the layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParameterId(usize);

#[derive(Clone, Copy)]
pub enum Init {
    Constant(f32),
    /// Glorot and Bengio's uniform rule, for a shape that ends in inputs and outputs.
    Xavier,
    /// Uniform, within this distance of 0.
    Within(f32),
    /// For a square matrix.
    Identity,
}

/// The tensors that a model has asked for.
#[derive(Default)]
pub struct Declarations {
    pub layout: Layout,
    inits: Vec<Init>,
    /// The tensors that keep a leading axis of 1.
    shared: Vec<ParameterId>,
    /// Each convolution and linear layer: its weight, whose last axis is its units, and its bias if it has one.
    pub layers: Vec<Vec<ParameterId>>,
    /// The scale and shift of each normalisation.
    pub norms: Vec<ParameterId>,
    /// While it is set, each new layer gets the square matrix of a T-net.
    pub transforms: bool,
    /// While it is set, each new layer gets this learned dropout.
    pub dropout: Option<DropoutKind>,
    pub dropouts: Vec<Dropout>,
}

impl Declarations {
    pub fn declare(&mut self, name: &str, shape: &[u32], role: Role, init: Init) -> ParameterId {
        self.layout.tensors.push(TensorSlot {
            name: name.to_owned(),
            shape: shape.to_vec(),
            role: role.into(),
            published: String::new(),
        });
        self.inits.push(init);
        ParameterId(self.inits.len() - 1)
    }

    /// Declares a trained tensor that belongs to `owner`, under the name `<prefix>.<the owner's name>`. Its shape is
    /// what `shape` makes of the owner's.
    pub fn declare_for(
        &mut self,
        owner: ParameterId,
        prefix: &str,
        shape: impl FnOnce(&[u32]) -> Vec<u32>,
        init: Init,
    ) -> ParameterId {
        let TensorSlot { name, shape: owners, .. } = self.slot(owner);
        self.declare(&format!("{prefix}.{name}"), &shape(owners), Role::Trained, init)
    }

    /// Declares a trained tensor that no episode adapts. Its value is `[1, ..]`, so one product serves a whole block.
    pub fn declare_shared(&mut self, name: &str, shape: &[u32], init: Init) -> ParameterId {
        let id = self.declare(name, shape, Role::Trained, init);
        self.shared.push(id);
        id
    }

    /// Notes a layer of a weight and maybe a bias, and gives the transform that is to follow it, if any.
    pub fn add_layer(&mut self, tensors: &[ParameterId]) -> Option<ParameterId> {
        self.layers.push(tensors.to_vec());
        let square = |shape: &[u32]| vec![shape[shape.len() - 1]; 2];
        self.transforms.then(|| self.declare_for(tensors[0], "transform", square, Init::Identity))
    }

    /// Makes the tensors that `declare` adds those of an ensemble's `member`.
    pub fn in_member<T>(&mut self, member: usize, declare: impl FnOnce(&mut Self) -> T) -> T {
        let (first, declared) = (self.inits.len(), declare(self));
        self.layout.tensors[first..].iter_mut().for_each(|slot| slot.name = slot.name_in(member));
        declared
    }

    /// Freezes the tensors that have `role` in the backbone's first `layers`.
    pub fn freeze(&mut self, role: Role, layers: u32) {
        let count = self.layout.of_layers(layers as usize).tensors.len();
        self.layout.tensors[..count]
            .iter_mut()
            .filter(|slot| slot.role() == role)
            .for_each(|slot| slot.set_role(Role::Frozen));
    }

    /// Says what the hub's files call these tensors: `<module>.<name>`.
    pub fn publish(&mut self, module: &str, names: &[(ParameterId, &str)]) {
        names.iter().for_each(|(id, name)| self.layout.tensors[id.0].published = format!("{module}.{name}"));
    }

    pub fn slot(&self, id: ParameterId) -> &TensorSlot {
        &self.layout.tensors[id.0]
    }

    pub fn init(&self, id: ParameterId) -> Init {
        self.inits[id.0]
    }

    pub fn ids(&self) -> impl Iterator<Item = ParameterId> + use<> {
        (0..self.inits.len()).map(ParameterId)
    }

    /// The tensors declared so far that the outer optimiser steps.
    pub fn trained(&self) -> Vec<ParameterId> {
        self.ids().filter(|id| self.slot(*id).role() == Role::Trained).collect()
    }

    /// Those of them that inner steps may change. A support loss would only turn the noise of dropout off.
    pub fn adaptable(&self) -> Vec<ParameterId> {
        self.trained().into_iter().filter(|id| !self.slot(*id).is_dropout()).collect()
    }

    /// How many values those tensors have.
    pub fn elements(&self, ids: &[ParameterId]) -> u32 {
        ids.iter().map(|&id| self.slot(id).elements() as u32).sum()
    }

    /// Each tensor draws from a stream of its own name, so adding one leaves the others as they were.
    pub fn initial_weights(&self, seed: u64) -> Vec<f32> {
        let mut weights = Vec::with_capacity(self.layout.elements());
        for (slot, init) in self.layout.tensors.iter().zip(&self.inits) {
            let within = |bound| {
                let mut rng = Rng::new(seed, &format!("weights {}", slot.name), 0);
                (0..slot.elements()).map(move |_| rng.within(bound))
            };
            match (init, slot.shape.as_slice()) {
                (&Init::Within(bound), _) => weights.extend(within(bound)),
                (&Init::Constant(value), _) => weights.extend(std::iter::repeat_n(value, slot.elements())),
                (Init::Xavier, [window @ .., inputs, outputs]) => {
                    weights.extend(within((6.0 / (window.iter().product::<u32>() * (inputs + outputs)) as f32).sqrt()));
                }
                (Init::Identity, &[side, _]) => {
                    weights.extend((0..side * side).map(|i| f32::from(i % (side + 1) == 0)))
                }
                _ => unreachable!("{} has no inputs and outputs", slot.name),
            }
        }
        weights
    }
}

/// A value `[episodes, ..]` for each declared tensor.
pub struct Parameters {
    tensors: Vec<Tensor>,
    roles: Vec<Role>,
    /// Set in training, where dropout is random.
    pub draws: Option<Rc<Draws>>,
    /// Whether only positive gradients go back into a block.
    pub guided: bool,
}

impl Parameters {
    /// Views of the flat `weights`, the same for each of the episodes.
    pub fn view(declarations: &Declarations, weights: &Tensor, episodes: i64) -> Self {
        let layout = &declarations.layout;
        assert_eq!(weights.size(), [layout.elements() as i64], "the weights do not fit the model");
        let lengths: Vec<_> = layout.tensors.iter().map(|slot| slot.elements() as i64).collect();
        let view = |(flat, id): (Tensor, ParameterId)| {
            let slot = declarations.slot(id);
            let mut shape: Vec<_> = [1].into_iter().chain(slot.shape.iter().map(|&side| side.into())).collect();
            let single = flat.view(shape.as_slice());
            shape[0] = episodes;
            if episodes == 1 || declarations.shared.contains(&id) { single } else { single.expand(shape, false) }
        };
        let tensors = weights.split_with_sizes(lengths, 0).into_iter().zip(declarations.ids()).map(view).collect();
        Self { tensors, roles: layout.tensors.iter().map(TensorSlot::role).collect(), draws: None, guided: false }
    }

    pub fn is_frozen(&self, id: ParameterId) -> bool {
        self.roles[id.0] == Role::Frozen
    }

    /// Those that autograd follows.
    pub fn differentiable(&self) -> impl Iterator<Item = ParameterId> {
        (0..self.tensors.len()).map(ParameterId).filter(|&id| self[id].requires_grad())
    }

    /// These parameters with each of `ids` replaced by what `change` makes of its position in `ids` and its value.
    pub fn replacing(&self, ids: &[ParameterId], mut change: impl FnMut(usize, &Tensor) -> Tensor) -> Self {
        let mut changed = self.clone();
        for (position, id) in ids.iter().enumerate() {
            changed.tensors[id.0] = change(position, &self[*id]);
        }
        changed
    }

    /// Those tensors in one row for each episode.
    pub fn flat(&self, ids: &[ParameterId]) -> Tensor {
        Tensor::cat(&Vec::from_iter(ids.iter().map(|&id| self[id].flatten(1, -1))), 1)
    }

    /// These parameters with `ids` taken from such `rows`.
    pub fn with_flat(&self, ids: &[ParameterId], rows: &Tensor) -> Self {
        let lengths = Vec::from_iter(ids.iter().map(|&id| self[id].size()[1..].iter().product::<i64>()));
        let parts = rows.split_with_sizes(lengths, 1);
        self.replacing(ids, |position, own| parts[position].view_as(own))
    }

    pub fn map(&self, change: impl Fn(&Tensor) -> Tensor) -> Self {
        Self {
            tensors: self.tensors.iter().map(change).collect(),
            roles: self.roles.clone(),
            draws: self.draws.clone(),
            guided: self.guided,
        }
    }

    pub fn guiding(&self) -> Self {
        Self { guided: true, ..self.clone() }
    }

    /// Adds a tensor that lives only as long as these episodes.
    pub fn push(&mut self, value: Tensor) -> ParameterId {
        self.tensors.push(value);
        ParameterId(self.tensors.len() - 1)
    }

    /// These parameters with `ids` cut from their history, as the start of a new one.
    pub fn as_leaves(&self, ids: &[ParameterId]) -> Self {
        self.replacing(ids, |_, value| value.detach().set_requires_grad(true))
    }

    /// The gradients of the scalar `loss`, which are themselves `differentiable` if asked.
    pub fn gradients(&self, ids: &[ParameterId], loss: &Tensor, differentiable: bool) -> Vec<Tensor> {
        let inputs: Vec<_> = ids.iter().map(|&id| &self[id]).collect();
        Tensor::run_backward(&[loss], &inputs, differentiable, differentiable)
    }
}

impl Clone for Parameters {
    /// Shares the tensors and their history.
    fn clone(&self) -> Self {
        self.map(Tensor::shallow_clone)
    }
}

impl Index<ParameterId> for Parameters {
    type Output = Tensor;

    fn index(&self, id: ParameterId) -> &Tensor {
        &self.tensors[id.0]
    }
}

/// The batch statistics `[episodes, ..]` of a forward pass, each for the running statistic that should move towards it.
pub type Measured = Vec<(ParameterId, Tensor)>;
