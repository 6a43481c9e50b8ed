//! What every call passes first: a token, the rate limit and then its role.

use std::sync::Arc;

use futures::{Stream, StreamExt, stream};
use kshot_proto::v1::TokenRole;
use tonic::{Request, Status, service::Interceptor};

use super::Responses;
use crate::{
    Coordinator,
    tokens::{CALLS_PER_SECOND, Caller},
};

/// It runs before the body of a request is read.
#[derive(Clone)]
pub struct Guard {
    pub coordinator: Arc<Coordinator>,
    /// Workers call as fast as they compute, and the scheduler bounds what each of them has in hand.
    pub limits_rate: bool,
}

impl Interceptor for Guard {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let header = request.metadata().get("authorization").and_then(|value| value.to_str().ok()?.split_once(' '));
        let secret =
            header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, secret)| secret.trim());
        let refused = &self.coordinator.metrics.calls_refused;
        let caller = secret
            .ok_or_else(|| Status::unauthenticated("every call needs the header `authorization: Bearer TOKEN`"))
            .and_then(|secret| self.coordinator.tokens.caller(secret).ok_or_else(unknown_token))
            .inspect_err(|_| _ = refused.of("token").inc())?;
        if self.limits_rate && !caller.may_call() {
            refused.of("rate").inc();
            return Err(Status::resource_exhausted(format!("a token may make {CALLS_PER_SECOND} calls a second")));
        }
        request.extensions_mut().insert(caller);
        Ok(request)
    }
}

pub fn unknown_token() -> Status {
    Status::unauthenticated("the token is not one of this coordinator's, or has been revoked")
}

/// The caller of `request`, who must have `role`.
pub fn require<T>(request: &Request<T>, role: TokenRole) -> Result<Arc<Caller>, Status> {
    let caller = request.extensions().get::<Arc<Caller>>().ok_or_else(unknown_token)?;
    let word = |role: TokenRole| format!("{role:?}").to_lowercase();
    caller.has(role).then(|| caller.clone()).ok_or_else(|| {
        let (name, own) = (&caller.token.name, word(caller.token.role()));
        Status::permission_denied(format!(
            "this needs the role {}, and the token {name:?} has the role {own}",
            word(role)
        ))
    })
}

/// Cuts `responses` off, with an error, once the caller's token is revoked.
pub fn until_revoked<T: Send + 'static>(
    caller: &Caller,
    responses: impl Stream<Item = Result<T, Status>> + Send + 'static,
) -> Responses<T> {
    let revoked = caller.revoked.clone();
    let responses = responses.take_until(revoked.clone().cancelled_owned());
    Box::pin(responses.chain(stream::iter(
        std::iter::once_with(move || revoked.is_cancelled().then(|| Err(unknown_token()))).flatten(),
    )))
}
