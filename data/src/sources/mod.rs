//! Where images come from: the user's own files, and each named set.

pub mod cifar;
pub(crate) mod digits;
pub mod glyphs;
pub mod mini_imagenet;
pub mod omniglot;
pub mod own;
pub mod sinusoid;

use std::path::Path;

use kshot_proto::v1::{Data, Source};

use crate::{Catalog, DataError, Spool, download::cache_folder};

/// Lists the source that a resolved spec names, downloading it first if need be.
pub fn open(data: &Data, spool: &Spool) -> Result<Catalog, DataError> {
    let path = Path::new(data.path());
    match data.source() {
        Source::Folder | Source::Embeddings | Source::Unspecified => own::open(data, spool),
        Source::Glyphs => Ok(glyphs::open(data.glyphs.unwrap_or_default(), data.seed())),
        Source::Omniglot if data.path.is_some() => omniglot::open(path),
        Source::Omniglot => omniglot::download(&omniglot::remotes(), &cache_folder("omniglot")?),
        source @ (Source::CifarFs | Source::Fc100) if data.path.is_some() => cifar::open(path, source),
        source @ (Source::CifarFs | Source::Fc100) => {
            let folder = cache_folder("cifar100")?;
            cifar::remote().fetch_into(&folder).and_then(|()| cifar::open(&folder, source))
        }
        Source::MiniImagenet => mini_imagenet::open(path, data.lists.as_ref().map_or(path, Path::new), spool),
        Source::Mnist | Source::Usps => {
            digits::items(data, spool).and_then(|(items, own)| own::catalog(items, own, path))
        }
        Source::Sinusoid => Err(DataError::invalid("data.source", "must be a source that has classes".to_owned())),
    }
}
