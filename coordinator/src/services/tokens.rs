//! `TokenService`.

use std::sync::Arc;

use kshot_proto::v1::{token_service_server::TokenService, *};
use tonic::{Request, Response, Status};

use super::guard::require;
use crate::Coordinator;

pub struct Tokens(pub Arc<Coordinator>);

#[tonic::async_trait]
impl TokenService for Tokens {
    async fn create_token(
        &self,
        request: Request<CreateTokenRequest>,
    ) -> Result<Response<CreateTokenResponse>, Status> {
        let (admin, token) = (require(&request, TokenRole::Admin)?, request.into_inner().token.unwrap_or_default());
        let secret = self.0.create_token(token.clone())?;
        tracing::info!(name = token.name, role = ?token.role(), by = admin.token.name, "token created");
        Ok(Response::new(CreateTokenResponse { secret }))
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Result<Response<ListTokensResponse>, Status> {
        require(&request, TokenRole::Admin)?;
        Ok(Response::new(ListTokensResponse { tokens: self.0.tokens.list() }))
    }

    async fn revoke_token(
        &self,
        request: Request<RevokeTokenRequest>,
    ) -> Result<Response<RevokeTokenResponse>, Status> {
        let (admin, name) = (require(&request, TokenRole::Admin)?, request.into_inner().name);
        self.0.revoke_token(&name)?;
        tracing::info!(name, by = admin.token.name, "token revoked");
        Ok(Response::new(RevokeTokenResponse {}))
    }
}
