//! Several updates in one task.
//!
//! A meta-batch cannot be shared out if it is one block or there is one worker, and it can take less time than its weights
//! and gradient take to travel. So the worker steps the optimiser itself, with the coordinator's own code, and no bit depends on where a
//! stretch starts or ends.

use std::{sync::Arc, time::Duration};

use kshot_proto::v1::{Failure, Findings, Layout, Stretch, Train};

use super::optimizer::Optimizer;
use crate::Output;

/// Short enough for other jobs, pauses and checkpoints not to wait noticeably.
const MIN_DURATION: Duration = Duration::from_millis(250);
/// The weights and their moments come back after each stretch. At this duration, that costs about a twentieth of the time.
const DURATION_PER_WEIGHT: Duration = Duration::from_nanos(500);
/// The default time between checkpoints.
const MAX_DURATION: Duration = Duration::from_secs(10);
/// The optimiser's state makes a stretch three times as much to send as one update.
const MIN_UPDATES: u64 = 4;
const MAX_UPDATES: u64 = 4096;
/// Keeps a task well within the size of a message.
const MAX_SAMPLES: u64 = 1 << 20;

/// Returns the number of updates in the next task, which is at most `remaining`.
pub fn choose_length(train: &Train, weight_count: usize, update_time: Duration, remaining: u64) -> u64 {
    let duration = (DURATION_PER_WEIGHT * weight_count as u32).clamp(MIN_DURATION, MAX_DURATION);
    let max_updates = MAX_UPDATES.min(MAX_SAMPLES / train.count_samples_per_update().max(1)).min(remaining);
    let updates = (duration.div_duration_f64(update_time) as u64).min(max_updates);
    if updates < MIN_UPDATES { 1 } else { updates }
}

/// Carries out a `stretch` from the bytes of its weights and moments. From the number of a batch and the weights, `gradient`
/// gives the output of a `Gradient` task.
pub async fn run_stretch<F: Future<Output = Result<Output, Failure>>>(
    stretch: &Stretch,
    layout: &Layout,
    [weights, moments]: [&[u8]; 2],
    mut gradient: impl FnMut(usize, Arc<Vec<f32>>) -> F,
) -> Result<Output, Failure> {
    let (mut weights, mut first): (Arc<Vec<f32>>, Vec<f32>) =
        (Arc::new(bytemuck::pod_collect_to_vec(weights)), bytemuck::pod_collect_to_vec(moments));
    let (train, mut findings) = (stretch.train.unwrap_or_default(), Findings::default());
    if first.len() != 2 * weights.len() {
        return Err(Failure::internal("a task came without moments that fit its model"));
    }
    let mut optimizer = Optimizer { steps: stretch.optimizer_steps, second: first.split_off(weights.len()), first };
    for (number, batch) in stretch.batches.iter().enumerate() {
        let Output { findings: Findings { episodes, .. }, values } = gradient(number, weights.clone()).await?;
        let stepped = optimizer.update(&train, layout, batch.update, &weights, (&episodes, values));
        findings.episodes.extend(episodes);
        // Whether the job can go on after a skipped update is for its driver to say.
        let Some((next, norm)) = stepped else { break };
        weights = Arc::new(next);
        findings.gradient_norms.push(norm);
    }
    Ok(Output { findings, values: [&weights[..], &optimizer.first, &optimizer.second].concat() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stretch_grows_with_the_model_and_stays_within_its_limits() {
        let train = Train { meta_batch: Some(1), batch: Some(128), ..Train::default() };
        let update_time = Duration::from_millis(5);
        let lengths =
            [100_000, 12_000_000, 200_000_000].map(|weights| choose_length(&train, weights, update_time, 9999));
        assert_eq!(lengths, [50, 1200, 2000]);
        assert_eq!(choose_length(&train, 12_000_000, update_time, 3), 1);
        assert_eq!(choose_length(&Train { meta_batch: Some(1024), ..train }, 100_000, update_time, 9999), 8);
    }
}
