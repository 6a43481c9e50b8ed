//! `kshot token`.

use kshot_proto::{
    document::from_json,
    v1::{token_service_client::TokenServiceClient, *},
};
use serde_json::json;

use crate::{client::Remote, report};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Make a token and print its secret, which is not shown again
    Create {
        /// Its holder. Jobs, uploads and fair shares go by this name
        name: String,
        #[arg(long, value_parser = ["admin", "submitter", "viewer", "worker"])]
        role: String,
        #[command(flatten)]
        remote: Remote,
    },
    /// List the names and roles
    List(Remote),
    /// End a token, and every call that is using it
    Revoke {
        name: String,
        #[command(flatten)]
        remote: Remote,
    },
}

impl Action {
    pub async fn execute(self) -> Result<String, Failure> {
        let (Self::Create { remote, .. } | Self::List(remote) | Self::Revoke { remote, .. }) = &self;
        let client = remote.client()?;
        let mut tokens = TokenServiceClient::new(client.channel.clone());
        match self {
            Self::Create { name, role, .. } => {
                let token = Some(from_json(&json!({"name": name, "role": role}))?);
                let secret = client.answer(tokens.create_token(CreateTokenRequest { token }).await)?.secret;
                Ok(if client.json { format!("{:#}\n", json!({"secret": secret})) } else { secret + "\n" })
            }
            Self::List(_) => {
                Ok(client
                    .show_all(&client.answer(tokens.list_tokens(ListTokensRequest {}).await)?.tokens, report::tokens))
            }
            Self::Revoke { name, .. } => {
                client.answer(tokens.revoke_token(RevokeTokenRequest { name }).await).map(|_| String::new())
            }
        }
    }
}
