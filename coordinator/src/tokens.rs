//! Who may call, and how often. Only the hash of a token is kept.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use kshot_proto::{
    access::read_text,
    v1::{Failure, Token, TokenRole},
};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::Code;

use crate::{Coordinator, Error, secrets, store::Store};

pub const CALLS_PER_SECOND: u32 = 200;
/// A token that has been idle may make this many seconds' worth of calls at once.
const BURST: Duration = Duration::from_secs(5);
const SHORTEST_SECRET: usize = 32;

/// By the hashes of their secrets.
pub struct Tokens(Mutex<HashMap<String, Arc<Caller>>>);

/// The holder of a token.
pub struct Caller {
    pub token: Token,
    pub revoked: CancellationToken,
    /// When its calls so far will have been paid for.
    paid_until: Mutex<Instant>,
}

impl Caller {
    fn new(token: Token) -> Arc<Self> {
        Arc::new(Self { token, revoked: CancellationToken::new(), paid_until: Mutex::new(Instant::now()) })
    }

    /// Counts a call, unless it is one too many.
    pub fn may_call(&self) -> bool {
        let (mut paid_until, now) = (self.paid_until.lock(), Instant::now());
        let next = now.max(*paid_until) + Duration::from_secs(1) / CALLS_PER_SECOND;
        (next <= now + BURST).then(|| *paid_until = next).is_some()
    }

    /// An admin has every role, and a submitter is a viewer too.
    pub fn has(&self, role: TokenRole) -> bool {
        let own = self.token.role();
        own == role || own == TokenRole::Admin || (own, role) == (TokenRole::Submitter, TokenRole::Viewer)
    }
}

fn hash(secret: &str) -> String {
    blake3::hash(secret.as_bytes()).to_string()
}

fn new_secret() -> Result<String, Error> {
    Ok(format!("kshot_{}", secrets::random(32)?))
}

impl Tokens {
    pub fn load(store: &Store) -> Result<Self, Error> {
        Ok(Self(Mutex::new(store.tokens()?.into_iter().map(|(token, hash)| (hash, Caller::new(token))).collect())))
    }

    /// Looking up a hash takes a time that says nothing about any secret.
    pub fn caller(&self, secret: &str) -> Option<Arc<Caller>> {
        let hash = hash(secret);
        self.0.lock().get(&hash).cloned()
    }

    pub fn list(&self) -> Vec<Token> {
        let mut tokens: Vec<_> = self.0.lock().values().map(|caller| caller.token.clone()).collect();
        tokens.sort_by(|a, b| a.name.cmp(&b.name));
        tokens
    }
}

impl Coordinator {
    /// Gives the new token's secret.
    pub(crate) fn create_token(&self, token: Token) -> Result<String, Error> {
        // The name is also that of the folder of its uploads.
        let plain = |c: char| c.is_ascii_alphanumeric() || "._-@".contains(c);
        if !token.name.starts_with(|c: char| c.is_ascii_alphanumeric())
            || token.name.len() > 64
            || !token.name.chars().all(plain)
        {
            return Err(Failure::bad_input(
                "a token's name is up to 64 letters, digits and `._-@`, and starts with a letter or digit",
            )
            .into());
        }
        if token.role() == TokenRole::Unspecified {
            return Err(Failure::bad_input("a token needs a role").into());
        }
        let (mut callers, secret) = (self.tokens.0.lock(), new_secret()?);
        if callers.values().any(|caller| caller.token.name == token.name) {
            return Err(Error::Refused(
                Code::AlreadyExists,
                format!("there is a token called {:?}; revoke it first", token.name),
            ));
        }
        self.store.put_token(&token, &hash(&secret))?;
        callers.insert(hash(&secret), Caller::new(token));
        Ok(secret)
    }

    pub(crate) fn revoke_token(&self, name: &str) -> Result<(), Error> {
        let mut callers = self.tokens.0.lock();
        self.store.remove_token(name)?;
        let revoked = callers.extract_if(|_, caller| caller.token.name == name).next();
        revoked
            .map(|(_, caller)| caller.revoked.cancel())
            .ok_or_else(|| Error::Refused(Code::NotFound, format!("there is no token called {name:?}")))
    }

    /// At the first start, writes `admin.token` and `worker.token` in the state folder. With `renew_admin`, replaces the
    /// first of them. Gives the files that it wrote.
    ///
    /// With a folder of secrets it writes nothing, and takes those two tokens from there at every start.
    pub fn provide_tokens(&self, renew_admin: bool) -> Result<Vec<PathBuf>, Error> {
        let (first_start, mut written) = (self.store.setting("has_tokens")?.is_none(), Vec::new());
        for (name, role, wanted) in [("admin", TokenRole::Admin, renew_admin), ("worker", TokenRole::Worker, false)] {
            let (token, file) = (Token { name: name.to_owned(), role: role.into() }, format!("{name}.token"));
            if let Some(folder) = &self.secrets {
                self.adopt_token(token, &folder.join(file))?;
            } else if first_start || wanted {
                let _ = self.revoke_token(name);
                written.push(self.folder.join(&file));
                secrets::write(&self.folder.join(file), &self.create_token(token)?)?;
            }
        }
        if first_start {
            self.store.set("has_tokens", "yes")?;
        }
        Ok(written)
    }

    fn adopt_token(&self, token: Token, file: &Path) -> Result<(), Error> {
        let (text, refuse) = (read_text(file)?, |problem| Failure::bad_input(format!("{} {problem}", file.display())));
        let secret = text.trim();
        if secret.len() < SHORTEST_SECRET || !secret.chars().all(|c| c.is_ascii_graphic()) {
            return Err(refuse(format!("must hold one word of at least {SHORTEST_SECRET} random characters")).into());
        }
        if let Some(other) = self.tokens.caller(secret).filter(|caller| caller.token.name != token.name) {
            return Err(refuse(format!("holds the secret of the token {:?}", other.token.name)).into());
        }
        let _ = self.revoke_token(&token.name);
        self.store.put_token(&token, &hash(secret))?;
        self.tokens.0.lock().insert(hash(secret), Caller::new(token));
        Ok(())
    }

    /// The secret of a token that is stored nowhere, for a command that is its own client.
    pub fn passing_token(&self, role: TokenRole) -> Result<String, Error> {
        let secret = new_secret()?;
        self.tokens.0.lock().insert(hash(&secret), Caller::new(Token { name: "local".to_owned(), role: role.into() }));
        Ok(secret)
    }
}
