//! Asking a worker what learned dropout has pruned.

use kshot_proto::{
    Object,
    v1::{DropoutKind, Look, ModelSpec, Network, Sight, Sparsity, operation},
};

use crate::{Output, Task};

pub fn task(model: &ModelSpec, weights: &Object) -> Task {
    Task::compute(
        model,
        weights,
        None,
        operation::Kind::Look(Look { sight: Sight::Sparsity.into(), ..Look::default() }),
    )
}

/// From the `output` of that task.
pub fn summary(output: Output, network: &Network) -> Sparsity {
    let layers = output.findings.sparsity;
    let size = layers.iter().map(|layer| f64::from(layer.size)).sum::<f64>().max(1.0);
    let of_weights = network.dropout.is_some_and(|dropout| dropout.kind() == DropoutKind::Variational);
    Sparsity { of_weights, share: layers.iter().map(|layer| layer.pruned).sum::<f64>() / size, layers }
}
