//! Carrying out the operations of `work.proto`, block by block.

use std::{collections::HashMap, future::ready, sync::Arc};

use bytes::Bytes;
use futures::FutureExt;
use kshot_jobs::{Output, Subtree, TreeSum, run_stretch};
use kshot_learn::{Episodes, Learner, Pending};
use kshot_proto::v1::{operation::Kind, *};
use tch::Tensor;
use tokio_util::sync::CancellationToken;

use crate::{
    context::{Context, Work, malformed},
    device::Device,
    operands,
    pool::{Pace, Pool},
};

pub async fn run(
    mut operation: Operation,
    inputs: &HashMap<Bytes, Bytes>,
    pace: Pace,
    device: &Device,
    pool: &Pool,
) -> Result<Output, Failure> {
    let kind = operation.kind.take().ok_or_else(|| malformed("an operation that this worker knows"))?;
    if let Kind::Routine(routine) = kind {
        let inputs = inputs.clone();
        return Ok(pool.map(pace, 1, move |_| operands::run(&routine, &inputs)).await?.remove(0));
    }
    let learner = Learner::new(&operation.model.clone().unwrap_or_default())?;
    let context = |learner| Context::new(learner, operation, inputs, device);
    let blocks = |items: usize, block: u32| (items.div_ceil(block.max(1) as usize), block.max(1) as usize);
    let moments = |stretch: &Stretch| inputs.get(&stretch.moments).cloned().unwrap_or_default();
    let outputs = match kind {
        Kind::Describe(Describe { seed }) => {
            let (layout, layers) = (Some(learner.layout().clone()), learner.layers());
            let findings = Findings { layout, layers, width: learner.width(), ..Findings::default() };
            return Ok(Output { findings, values: learner.initial_weights(seed) });
        }
        Kind::Routine(_) => unreachable!("it needs no learner"),
        Kind::Look(look) => {
            let context = context(learner)?;
            return Ok(pool.map(pace, 1, move |_| context.look(&look)).await?.remove(0));
        }
        Kind::Gradient(batch) => return sum_gradients(Arc::new(context(learner)?), batch, None, pace, pool).await,
        Kind::Stretch(stretch) if stretch.batches.iter().any(|batch| batch.blocks() > 1) => {
            let context = Arc::new(context(learner)?);
            let gradient = |number: usize, weights| {
                sum_gradients(context.clone(), stretch.batches[number].clone(), Some(weights), pace, pool)
            };
            return run_stretch(&stretch, context.layout(), [context.weights(), &moments(&stretch)], gradient).await;
        }
        // All on one thread, since a GPU would otherwise wait for two to wake each other.
        Kind::Stretch(stretch) => {
            let (context, moments) = (context(learner)?, moments(&stretch));
            // Dropping this future cancels a stretch that a compute thread has begun.
            let cancellation = CancellationToken::new();
            let _cancel_on_drop = cancellation.clone().drop_guard();
            let work = move |_| {
                let gradient = |number: usize, weights: Arc<Vec<f32>>| {
                    if cancellation.is_cancelled() {
                        return ready(Err(Failure::internal("the task was abandoned")));
                    }
                    let batch = &stretch.batches[number];
                    ready(context.compute(training(batch, &batch.episodes, Some(&weights))))
                };
                let output = run_stretch(&stretch, context.layout(), [context.weights(), &moments], gradient);
                output.now_or_never().expect("every gradient is ready")
            };
            pool.map(pace, 1, work).await?
        }
        Kind::Evaluate(EpisodeBatch { episodes, block, augment, logits, .. }) => {
            let (context, (count, size)) = (context(learner)?, blocks(episodes.len(), block));
            let work = move |index| {
                let episodes = nth(&episodes, size, index);
                let mut output = context.compute(Work {
                    episodes,
                    augment,
                    weights: None,
                    update: None,
                    name: "evaluate",
                    compute: evaluate,
                })?;
                output.findings.logits.retain(|_| logits);
                Ok(output)
            };
            pool.map(pace, count, work).await?
        }
        Kind::Embed(ImageBatch { samples, block }) => {
            let (context, (count, size)) = (context(learner)?, blocks(samples.len(), block));
            let work = move |index| {
                let episodes = &[Episode { query: nth(&samples, size, index).to_vec(), ..Episode::default() }];
                context.compute(Work {
                    episodes,
                    augment: None,
                    weights: None,
                    update: None,
                    name: "embed",
                    compute: embed,
                })
            };
            pool.map(pace, count, work).await?
        }
    };
    Ok(joined(outputs))
}

/// With `weights`, those stand in for the task's own.
async fn sum_gradients(
    context: Arc<Context>,
    batch: EpisodeBatch,
    weights: Option<Arc<Vec<f32>>>,
    pace: Pace,
    pool: &Pool,
) -> Result<Output, Failure> {
    let (count, tree) = (batch.blocks(), TreeSum::new(batch.blocks()));
    let work = move |index| {
        let episodes = nth(&batch.episodes, batch.block.max(1) as usize, index);
        let output = context.compute(training(&batch, episodes, weights.as_deref().map(Vec::as_slice)))?;
        // Only the block that completes the sum has values.
        Ok(Output { values: tree.add(Subtree::leaf(index), output.values).unwrap_or_default(), ..output })
    };
    pool.map(pace, count, work).await.map(joined)
}

fn joined(outputs: Vec<Output>) -> Output {
    let mut joined = Output::default();
    for Output { findings, values } in outputs {
        joined.findings.episodes.extend(findings.episodes);
        joined.findings.right.extend(findings.right);
        joined.findings.logits.extend(findings.logits);
        joined.findings.gradient_norms.extend(findings.gradient_norms);
        if joined.values.is_empty() { joined.values = values } else { joined.values.extend(values) }
    }
    joined
}

fn training<'a>(batch: &EpisodeBatch, episodes: &'a [Episode], weights: Option<&'a [f32]>) -> Work<'a> {
    Work { episodes, augment: batch.augment, weights, update: Some(batch.update), name: "gradient", compute: gradient }
}

fn gradient(learner: &Learner, weights: &Tensor, block: &Episodes) -> Pending<Output> {
    let output = |(episodes, values)| Output { findings: Findings { episodes, ..Findings::default() }, values };
    learner.gradient(weights, block).map(output)
}

fn evaluate(learner: &Learner, weights: &Tensor, block: &Episodes) -> Pending<Output> {
    let labels = block.query.labels.shallow_clone();
    learner.evaluate(weights, block).map(move |(logits, episodes)| {
        let right = logits.argmax(2, false).eq_tensor(&labels.to_device(logits.device())).view(-1);
        let right = Vec::try_from(right).expect("they are truth values on one axis");
        let logits =
            Vec::try_from(logits.to_kind(tch::Kind::Float).flatten(0, -1)).expect("they are floats on one axis");
        Output { findings: Findings { episodes, right, logits, ..Findings::default() }, values: Vec::new() }
    })
}

fn embed(learner: &Learner, weights: &Tensor, block: &Episodes) -> Pending<Output> {
    learner.embed(weights, &block.query.images.squeeze_dim(0)).map(|values| Output { values, ..Output::default() })
}

fn nth<T>(items: &[T], size: usize, index: usize) -> &[T] {
    items.chunks(size).nth(index).unwrap_or_default()
}
