//! Which files a submitted job may read.

use std::path::{Path, PathBuf};

use kshot_proto::v1::Failure;
use tonic::Code;
use walkdir::WalkDir;

use crate::{Error, uploads};

pub struct Roots {
    state: PathBuf,
    /// `None` allows everything.
    data: Option<Vec<PathBuf>>,
}

impl Roots {
    pub fn new(state: &Path, data: Option<Vec<PathBuf>>) -> Result<Self, Error> {
        let real = |root: &PathBuf| {
            root.canonicalize()
                .map_err(|error| Failure::bad_input(format!("cannot use the data root {}: {error}", root.display())))
        };
        Ok(Self { state: state.to_owned(), data: data.map(|roots| roots.iter().map(real).collect()).transpose()? })
    }

    /// Refuses `paths`, each with its key, if they or any link under them lead outside the data roots, the outputs of jobs and the uploads
    /// of `user`. Archives need no check, since their entries are only ever read from within them.
    pub fn confine(&self, paths: Vec<(String, PathBuf)>, user: &str) -> Result<(), Error> {
        let Some(roots) = &self.data else { return Ok(()) };
        let own = [self.state.join("jobs"), uploads::folder_of(&self.state, user)];
        let allowed = |path: &Path| {
            path.canonicalize().is_ok_and(|real| {
                if real.starts_with(&self.state) { own.as_slice() } else { roots }
                    .iter()
                    .any(|root| real.starts_with(root))
            })
        };
        for (key, path) in paths {
            // The same words whether or not the target exists, which is not the submitter's to know.
            let refuse = |link: &Path| {
                let through =
                    if link == path { String::new() } else { format!(" through the link {}", link.display()) };
                let advice = "submit with `--upload`, or have the coordinator started with `--data-root`";
                Err(Error::Refused(
                    Code::PermissionDenied,
                    format!("`{key}` leads outside the folders that jobs may read{through}; {advice}"),
                ))
            };
            if !path.ancestors().find(|start| start.symlink_metadata().is_ok()).is_some_and(allowed) {
                return refuse(&path);
            }
            for entry in WalkDir::new(&path).min_depth(1).follow_links(true) {
                let checked = match &entry {
                    Ok(entry) => (entry.path_is_symlink() || entry.file_type().is_dir()).then_some(entry.path()),
                    Err(error) => error.path().filter(|path| path.is_symlink()),
                };
                if let Some(link) = checked.filter(|path| !allowed(path)) {
                    return refuse(link);
                }
            }
        }
        Ok(())
    }
}
