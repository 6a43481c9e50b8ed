//! Tasks that stand for all the work of a job, from which its time can be told.

use std::sync::Arc;

use kshot_data::{PackWriter, Split};
use kshot_proto::{Object, v1::Failure};

use super::{FewShot, problem::Problem};
use crate::{Task, Workforce, extraction::Extraction};

impl FewShot {
    pub(super) fn sample_work(&mut self, workforce: Workforce) -> Result<Vec<(Task, f64)>, Failure> {
        let weights =
            self.described.each_ref().map(|own| own.as_ref().map(|own| Object::from_floats(own.weights.clone())));
        let ([backbone, classifier, Some(learner)], plan) = (weights, &mut self.plan) else { return Ok(Vec::new()) };
        let training = |problem: &Problem, weights: &Object| {
            let whole = 0..problem.train.meta_batch() as usize;
            problem.uses(Split::Train).then(|| (problem.gradient(weights, 0, whole), problem.train.updates() as f64))
        };
        let mut probes =
            Vec::from_iter(plan.pretraining.iter().filter_map(|problem| training(problem, classifier.as_ref()?)));

        if let (Some((model, batches)), Some(corpus), Some(weights)) = (&plan.frozen, &plan.corpus, backbone) {
            let width = plan.method.model.channels;
            probes.push(
                Extraction::new(model.clone(), weights, width, corpus.pack.clone(), batches.clone()).probe(workforce),
            );
            // Any features take the method as long as the real ones. There is a row for each quarter turn.
            let mut writer = PackWriter::new(width as usize * size_of::<f32>(), &self.spool);
            writer.write(bytemuck::cast_slice(&vec![1.0_f32; 4 * width as usize]))?;
            plan.method.pack = Some(Arc::new(writer.finish()?));
            plan.method.rows = Some(batches.iter().flatten().map(|sample| (sample.image, 0)).collect());
        }

        let method = &plan.method;
        probes.extend(training(method, &learner));
        let validations =
            method.train.updates().checked_div(method.eval.every()).unwrap_or(0).max(method.uses(Split::Val).into());
        let evaluations = validations + 1 + u64::from(method.control.is_some()) + method.variants.len() as u64;
        let some = (method.train.block() as usize * workforce.threads_each()).min(method.eval.episodes() as usize);
        let times = evaluations as f64 * f64::from(method.eval.episodes()) / some as f64;
        probes.push((method.evaluate(&method.model, &learner, Split::Test, 0..some), times));
        Ok(probes)
    }
}
