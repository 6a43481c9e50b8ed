//! How a client or a worker reaches a coordinator: its address, its certificate and a token.

use std::{
    error::Error,
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use tonic::{
    Request, Status,
    metadata::{Ascii, MetadataValue},
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Uri},
};

use crate::{CHUNK_BYTES, DEFAULT_ADDRESS, WINDOW_BYTES, v1::Failure};

/// No option takes a token itself, since the process list would show it.
#[derive(clap::Args)]
pub struct Access {
    /// The coordinator, as HOST:PORT or a URL
    #[arg(long, env = "KSHOT_COORDINATOR", default_value = DEFAULT_ADDRESS, value_name = "URL")]
    pub coordinator: String,
    /// A file that holds a token [default: the value of KSHOT_TOKEN]
    #[arg(long, env = "KSHOT_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The coordinator's certificate, or that of its authority [default: the system's authorities]
    #[arg(long, env = "KSHOT_CERTIFICATE", value_name = "FILE")]
    certificate: Option<PathBuf>,
}

/// All that a call needs.
#[derive(Clone)]
pub struct Link {
    pub address: String,
    endpoint: Endpoint,
    bearer: Bearer,
}

#[derive(Clone)]
pub struct Bearer(MetadataValue<Ascii>);

pub type Authorised = InterceptedService<Channel, Bearer>;

/// Of a token or a certificate.
pub fn read_text(path: &Path) -> Result<String, Failure> {
    let bytes =
        fs::read(path).map_err(|error| Failure::bad_input(format!("cannot read {}: {error}", path.display())))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

impl Access {
    pub fn link(&self) -> Result<Link, Failure> {
        let token = match &self.token_file {
            Some(path) => read_text(path)?,
            None => std::env::var("KSHOT_TOKEN").map_err(|_| {
                Failure::bad_input(
                    "the coordinator takes a token: give `--token-file`, or set KSHOT_TOKEN_FILE or KSHOT_TOKEN. \
                     Its first start wrote admin.token and worker.token in its state folder",
                )
            })?,
        };
        Link::new(&self.coordinator, &token, self.certificate.as_deref())
    }
}

impl Link {
    /// `address` is `HOST:PORT` or a URL. A token leaves this machine only under TLS.
    pub fn new(address: &str, token: &str, certificate: Option<&Path>) -> Result<Self, Failure> {
        let malformed =
            || Failure::bad_input(format!("the coordinator must be HOST:PORT or an https URL, not {address:?}"));
        let uri: Uri = address.parse().map_err(|_| malformed())?;
        let authority = uri.authority().filter(|_| ["", "/"].contains(&uri.path())).ok_or_else(malformed)?;
        let host = authority.host().trim_matches(['[', ']']);
        let local = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
        let encrypted = match uri.scheme_str() {
            None => !local || certificate.is_some(),
            Some("https") => true,
            Some("http") if local => false,
            Some(_) => return Err(malformed()),
        };

        let mut endpoint = Endpoint::from_shared(format!("{}://{authority}", if encrypted { "https" } else { "http" }))
            .map_err(|_| malformed())?
            .connect_timeout(Duration::from_secs(10))
            .http2_keep_alive_interval(Duration::from_secs(10))
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_frame_size(CHUNK_BYTES as u32);
        if encrypted {
            let tls = ClientTlsConfig::new().domain_name(host).timeout(Duration::from_secs(10));
            let tls = match certificate {
                Some(path) => tls.ca_certificate(Certificate::from_pem(read_text(path)?)),
                None => tls.with_native_roots(),
            };
            endpoint = endpoint
                .tls_config(tls)
                .map_err(|error| Failure::bad_input(format!("cannot set up TLS: {}", root_cause(&error))))?;
        }
        let mut header = MetadataValue::try_from(format!("Bearer {}", token.trim()))
            .map_err(|_| Failure::bad_input("a token is one line of letters and digits, and this is not one"))?;
        header.set_sensitive(true);
        Ok(Self { address: address.to_owned(), endpoint, bearer: Bearer(header) })
    }

    /// A new connection, which is made at the first call.
    pub fn channel(&self) -> Authorised {
        InterceptedService::new(self.endpoint.connect_lazy(), self.bearer.clone())
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}

/// What is at the bottom of a failed call, where the layers above only say "transport error".
pub fn cause_of(status: &Status) -> String {
    status.source().map_or_else(|| status.message().to_owned(), root_cause)
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
