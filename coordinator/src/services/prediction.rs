//! `PredictionService`.

use std::{collections::VecDeque, path::PathBuf, sync::Arc};

use kshot_data::sources::own::Examples;
use kshot_jobs::inference::Classifier;
use kshot_proto::v1::{prediction_service_server::PredictionService, *};
use parking_lot::Mutex;
use prost::Message;
use tokio::{sync::Semaphore, task::block_in_place};
use tonic::{Request, Response, Status, Streaming};

use super::guard::require;
use crate::{Coordinator, Error, secrets};

/// Each holds its model's weights.
const KEPT_CLASSIFIERS: usize = 16;
const MAX_CALLS: usize = 32;
const MAX_CALL_BYTES: usize = 1 << 30;
/// Their predictions fit in the 4 MiB that a client takes by default.
const MAX_CALL_EXAMPLES: usize = 10_000;

pub struct Predictions {
    coordinator: Arc<Coordinator>,
    /// Each with its id and its user, from the one used last.
    classifiers: Mutex<VecDeque<(String, String, Arc<Classifier>)>>,
    calls: Semaphore,
}

impl Predictions {
    pub fn new(coordinator: Arc<Coordinator>) -> Self {
        Self { coordinator, classifiers: Mutex::default(), calls: Semaphore::new(MAX_CALLS) }
    }

    /// Reads the examples of `first`, and of the rest of its stream.
    async fn gather<M: Message>(
        &self,
        first: M,
        mut rest: Streaming<M>,
        of: fn(M) -> Vec<Example>,
    ) -> Result<Examples, Status> {
        if self.coordinator.hub.worker_count() == 0 {
            return Err(Status::unavailable("the coordinator has no worker"));
        }
        let (mut examples, mut next, mut bytes) = (Examples::new(&self.coordinator.spool), Some(first), 0);
        while let Some(message) = next {
            bytes += message.encoded_len();
            let more = of(message);
            if bytes > MAX_CALL_BYTES || examples.count() + more.len() > MAX_CALL_EXAMPLES {
                let limits = format!("{MAX_CALL_EXAMPLES} examples and {} MiB", MAX_CALL_BYTES >> 20);
                return Err(Status::resource_exhausted(format!("a call may have {limits}")));
            }
            block_in_place(|| more.into_iter().try_for_each(|example| examples.push(example)))
                .map_err(|error| Error::Job(error.into()))?;
            next = rest.message().await?;
        }
        Ok(examples)
    }
}

fn busy<E>(_: E) -> Status {
    Status::resource_exhausted(format!("the coordinator has its limit of {MAX_CALLS} such calls under way"))
}

#[tonic::async_trait]
impl PredictionService for Predictions {
    async fn adapt(&self, request: Request<Streaming<AdaptRequest>>) -> Result<Response<AdaptResponse>, Status> {
        let (user, _place) =
            (require(&request, TokenRole::Submitter)?.token.name.clone(), self.calls.try_acquire().map_err(busy)?);
        let mut messages = request.into_inner();
        let first = messages.message().await?.unwrap_or_default();
        let settings = first.settings.clone().unwrap_or_default();
        match settings.model.as_ref().and_then(|model| model.from.as_ref()) {
            Some(pretrained::From::Path(path)) => {
                block_in_place(|| {
                    self.coordinator.roots.confine(vec![("model.path".to_owned(), PathBuf::from(path))], &user)
                })?;
            }
            Some(pretrained::From::Hub(_)) => {}
            None => return Err(Status::invalid_argument("the first message must have `settings.model`")),
        }
        let examples = self.gather(first, messages, |message| message.examples).await?;
        let adapt = self.coordinator.session(&user, false, move |workers| {
            let (support, data) =
                ((examples.count() > 0).then(|| examples.into_catalog()).transpose()?, Data::default());
            Classifier::new(&settings, support.as_ref().map(|support| (support, &data)), workers)
        });
        let (classifier, id) = (Arc::new(adapt.await?), secrets::random(16)?);
        let (classes, calibration) = (classifier.classes().to_vec(), classifier.calibration().into());
        let mut kept = self.classifiers.lock();
        kept.push_front((id.clone(), user, classifier));
        kept.truncate(KEPT_CLASSIFIERS);
        Ok(Response::new(AdaptResponse { classifier: id, classes, calibration }))
    }

    async fn predict(&self, request: Request<Streaming<PredictRequest>>) -> Result<Response<PredictResponse>, Status> {
        let (user, _place) =
            (require(&request, TokenRole::Submitter)?.token.name.clone(), self.calls.try_acquire().map_err(busy)?);
        let mut messages = request.into_inner();
        let first = messages.message().await?.unwrap_or_default();
        let classifier = {
            let mut kept = self.classifiers.lock();
            let place = kept.iter().position(|(id, owner, _)| *id == first.classifier && *owner == user);
            let entry = place.and_then(|place| kept.remove(place));
            kept.push_front(
                entry.ok_or_else(|| Status::not_found("you have no such classifier here; call Adapt again"))?,
            );
            kept[0].2.clone()
        };
        // Without labels they are of one class, and so keep their order.
        let unlabelled = |message: PredictRequest| {
            message.inputs.into_iter().map(|input| Example { label: String::new(), ..input }).collect()
        };
        let inputs = self.gather(first, messages, unlabelled).await?;
        let predict = self.coordinator.session(&user, false, move |workers| {
            classifier.predict((&inputs.into_catalog()?, &Data::default()), workers)
        });
        Ok(Response::new(PredictResponse { predictions: predict.await? }))
    }
}
