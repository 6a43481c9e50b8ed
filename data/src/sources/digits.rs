//! MNIST (LeCun, Cortes and Burges), and USPS (Hull 1994) in the form of The Elements of Statistical Learning.

use std::path::{Path, PathBuf};

use kshot_proto::v1::{Data, Part, Source};

use super::own::{self, Content, Item};
use crate::{
    DataError, Spool,
    download::{Remote, cache_folder},
    formats::array::{Array, Element},
};

const HOME: &str = "https://ossci-datasets.s3.amazonaws.com/mnist";
/// The images and the labels of the training part, and then of the test part.
const MNIST: [[(&str, &str); 2]; 2] = [
    [
        ("train-images-idx3-ubyte.gz", "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
        ("train-labels-idx1-ubyte.gz", "d53e105ee54ea40749a09fcbcd1e9432"),
    ],
    [
        ("t10k-images-idx3-ubyte.gz", "9fb629c4189551a2d022fa330f9573f3"),
        ("t10k-labels-idx1-ubyte.gz", "ec29112dd5afa0611ce80d1b7f02629c"),
    ],
];
const USPS: [&str; 2] = ["zip.train.gz", "zip.test.gz"];
const USPS_SIDE: usize = 16;

pub fn items(data: &Data, spool: &Spool) -> Result<(Vec<Item>, Content), DataError> {
    let folder = data.path.as_ref().map_or_else(|| cache_folder("mnist"), |path| Ok(PathBuf::from(path)))?;
    let (part, file) =
        (usize::from(data.part() == Part::Test), |name| Some(folder.join(name).to_string_lossy().into()));
    let own = Data { first: data.first, ..Data::default() };
    if data.source() == Source::Mnist {
        for (name, md5) in MNIST[part].iter().filter(|_| data.path.is_none()) {
            let (url, md5) = (format!("{HOME}/{name}"), Some((*md5).to_owned()));
            Remote { url, md5, max_bytes: 16 << 20, key: "data.path".to_owned() }.fetch_into(&folder)?;
        }
        let [path, labels] = MNIST[part].map(|(name, _)| file(name));
        return own::items(&Data { path, labels, ..own }, spool);
    }

    let table =
        Data { path: file(USPS[part]), label: Some("1".to_owned()), source: Some(Source::Embeddings.into()), ..own };
    let (items, content) = own::items(&table, spool)?;
    let refuse = |_| DataError::unreadable(Path::new(table.path()), "its lines must be a digit and 256 pixels");
    let Content::Vectors(values, _) = content else { return Err(refuse("".into())) };
    let pixels = values.numbers().map(|value| ((value + 1.0) * 127.5).round() as u8).collect();
    let images =
        Array::new(pixels, Element::BYTE, &[values.shape()[0], USPS_SIDE, USPS_SIDE], false).map_err(refuse)?;
    Ok((items, Content::Pixels(images, 1.0)))
}
