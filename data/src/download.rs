//! Fetching the files of a named data set or model.

use std::{
    env,
    error::Error,
    fs,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use md5::{Digest, Md5};
use ureq::tls::{RootCerts, TlsConfig};

use crate::DataError;

/// A published file.
#[derive(Clone, Debug)]
pub struct Remote {
    /// Ends in the file's name.
    pub url: String,
    /// Where a sum is published.
    pub md5: Option<String>,
    /// A response longer than this is some other file.
    pub max_bytes: u64,
    /// The key of the spec that names a local copy.
    pub key: String,
}

/// Where `name` is kept: under `$XDG_CACHE_HOME/kshot`, or `~/.cache/kshot`.
pub fn cache_folder(name: &str) -> Result<PathBuf, DataError> {
    let problem = || DataError::unreadable(Path::new("~/.cache"), "this user has no home; set XDG_CACHE_HOME");
    let configured = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let root = configured.or_else(|| Some(env::home_dir()?.join(".cache"))).ok_or_else(problem)?;
    Ok(root.join("kshot").join(name))
}

impl Remote {
    /// Puts the file in `folder` unless it is there intact. It gets its name only after its checksum has matched.
    pub fn fetch_into(&self, folder: &Path) -> Result<(), DataError> {
        let target = folder.join(self.url.rsplit('/').next().unwrap_or_default());
        let intact = |sum: &String| fs::read(&target).is_ok_and(|bytes| md5(&bytes) == *sum);
        if self.md5.as_ref().map_or(target.exists(), intact) {
            return Ok(());
        }
        tracing::info!("downloading {} to {}", self.url, folder.display());
        self.download(folder, &target).map_err(|cause| DataError::Download {
            url: self.url.clone(),
            cause: cause.to_string(),
            key: self.key.clone(),
        })
    }

    fn download(&self, folder: &Path, target: &Path) -> Result<(), Box<dyn Error>> {
        let patience = Some(Duration::from_secs(30));
        // The system's certificates, since many clusters reach the network through a proxy of their own.
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
        let agent = ureq::Agent::config_builder().timeout_connect(patience).timeout_per_read(patience).tls_config(tls);
        let bytes = agent
            .build()
            .new_agent()
            .get(&self.url)
            .call()?
            .body_mut()
            .with_config()
            .limit(self.max_bytes)
            .read_to_vec()?;
        if let Some(published) = self.md5.as_ref().filter(|&published| *published != md5(&bytes)) {
            return Err(format!("its MD5 sum is {}, not the published {published}", md5(&bytes)).into());
        }
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&bytes)?;
        file.persist(target)?;
        Ok(())
    }
}

fn md5(bytes: &[u8]) -> String {
    hex::encode(Md5::digest(bytes))
}
