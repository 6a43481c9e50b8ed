//! The coordinator's certificate and key.

use std::{
    fs,
    path::{Path, PathBuf},
};

use kshot_proto::v1::Failure;
use rustls::pki_types::{CertificateDer, ServerName, pem::PemObject};
use tonic::transport::Identity;

use crate::{Error, secrets};

const CERTIFICATE: &str = "certificate.pem";
const KEY: &str = "key.pem";

/// Makes a self-signed certificate for `hosts` and for loopback in the `state` folder, and gives its path.
pub fn create(state: &Path, hosts: &[String]) -> Result<PathBuf, Error> {
    let certificate = state.join(CERTIFICATE);
    if certificate.exists() {
        let problem = format!("{} exists, and clients may trust it; remove it to make another", certificate.display());
        return Err(Failure::bad_input(problem).into());
    }
    if let Some(host) = hosts.iter().find(|host| ServerName::try_from(host.as_str()).is_err()) {
        return Err(Failure::bad_input(format!("{host:?} is no host name or IP address; leave out any port")).into());
    }
    let names = [hosts, &["localhost", "127.0.0.1", "::1"].map(str::to_owned)].concat();
    let made = rcgen::generate_simple_self_signed(names).map_err(Failure::internal)?;
    fs::create_dir_all(state).map_err(Error::file(state))?;
    secrets::write(&state.join(KEY), &made.signing_key.serialize_pem())?;
    fs::write(&certificate, made.cert.pem()).map_err(Error::file(&certificate))?;
    Ok(certificate)
}

/// Also gives the first certificate of the chain. `None` if the `folder` has none.
pub(crate) fn identity(folder: &Path) -> Result<Option<(Identity, CertificateDer<'static>)>, Error> {
    if !folder.join(CERTIFICATE).exists() {
        return Ok(None);
    }
    let read = |name| fs::read(folder.join(name)).map_err(Error::file(&folder.join(name)));
    let chain = read(CERTIFICATE)?;
    let own = CertificateDer::from_pem_slice(&chain)
        .map_err(|error| Failure::bad_input(format!("cannot use {CERTIFICATE}: {error}")))?;
    Ok(Some((Identity::from_pem(chain, read(KEY)?), own)))
}
