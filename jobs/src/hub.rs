//! Models on the Hugging Face hub: fetching them, and reading their configuration as a model card.

use std::{
    error::Error,
    fs,
    path::{Path, PathBuf},
};

use kshot_data::download::{Remote, cache_folder};
use kshot_proto::{MAX_VALUES, v1::*};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{model_file::MODEL_FILE, pretrained::unusable};

const CONFIG_FILE: &str = "config.json";
const PROCESSOR_FILE: &str = "preprocessor_config.json";
const SUPPORTED: &str = "kshot reads timm's resnet18, 34, 50, 101 and 152, and DINOv2 small and base";

/// Gives the folder of the model `name`, which is downloaded unless it is in the cache. `key` names a local copy.
pub fn fetch(name: &str, key: &str) -> Result<PathBuf, Failure> {
    let home = std::env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".to_owned());
    let folder = cache_folder("hub")?.join(name);
    let fetch = |file: &str, max_bytes: usize| {
        let url = format!("{}/{name}/resolve/main/{file}", home.trim_end_matches('/'));
        Remote { url, md5: None, max_bytes: max_bytes as u64, key: key.to_owned() }.fetch_into(&folder)
    };
    fetch(CONFIG_FILE, 1 << 20)?;
    if matches!(config(&folder)?, Config::Dinov2(_)) {
        fetch(PROCESSOR_FILE, 1 << 20)?;
    }
    // The weights come last, so that a model of another kind is refused before they are fetched.
    card(&folder)?;
    fetch(MODEL_FILE, MAX_VALUES * size_of::<f32>() + (1 << 20))?;
    Ok(folder)
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Config {
    Timm { architecture: String, pretrained_cfg: TimmProcessor },
    Dinov2(Dinov2Config),
    Other(serde::de::IgnoredAny),
}

#[derive(Deserialize)]
struct TimmProcessor {
    input_size: [u32; 3],
    crop_pct: f64,
    mean: [f64; 3],
    std: [f64; 3],
}

#[derive(Deserialize)]
struct Dinov2Config {
    model_type: String,
    hidden_act: String,
    use_swiglu_ffn: bool,
    hidden_size: u16,
    mlp_ratio: u8,
    num_hidden_layers: u8,
    num_attention_heads: u16,
    patch_size: u8,
    image_size: u16,
    layer_norm_eps: f64,
}

#[derive(Deserialize)]
struct Dinov2Processor {
    crop_size: CropSize,
    size: Size,
    image_mean: [f64; 3],
    image_std: [f64; 3],
}

#[derive(Deserialize)]
struct CropSize {
    height: u32,
}

#[derive(Deserialize)]
struct Size {
    shortest_edge: f64,
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T, Failure> {
    let parse = || Ok::<_, Box<dyn Error>>(serde_json::from_str(&encoding_rs::UTF_8.decode(&fs::read(path)?).0)?);
    parse().map_err(|cause| unusable(path, cause))
}

fn config(folder: &Path) -> Result<Config, Failure> {
    read(&folder.join(CONFIG_FILE))
}

pub fn card(folder: &Path) -> Result<ModelCard, Failure> {
    let unsupported = || unusable(&folder.join(CONFIG_FILE), format!("it is another kind of model; {SUPPORTED}"));
    let (kind, side, crop, [mean, deviation]) = match config(folder)? {
        Config::Timm { architecture, pretrained_cfg: TimmProcessor { input_size, crop_pct, mean, std } } => (
            network::Kind::Resnet(resnet(&architecture).ok_or_else(unsupported)?),
            input_size[1],
            crop_pct,
            [mean, std],
        ),
        Config::Dinov2(config) => {
            let kind = network::Kind::Dinov2(dinov2(&config).ok_or_else(unsupported)?);
            let Dinov2Processor { crop_size, size, image_mean, image_std } = read(&folder.join(PROCESSOR_FILE))?;
            (kind, crop_size.height, f64::from(crop_size.height) / size.shortest_edge, [image_mean, image_std])
        }
        Config::Other(_) => return Err(unsupported()),
    };
    let (image_size, channels, filter) = (Some(side), Some(3), Some(Filter::Bicubic.into()));
    Ok(ModelCard {
        network: Some(Network {
            kind: Some(kind),
            mean: mean.into(),
            deviation: deviation.into(),
            ..Network::default()
        }),
        data: Some(Data { image_size, channels, invert: Some(false), crop: Some(crop), filter, ..Data::default() }),
        ..ModelCard::default()
    })
}

fn resnet(architecture: &str) -> Option<ResNet> {
    let (units, bottleneck) = match architecture {
        "resnet18" => ([2, 2, 2, 2], false),
        "resnet34" => ([3, 4, 6, 3], false),
        "resnet50" => ([3, 4, 6, 3], true),
        "resnet101" => ([3, 4, 23, 3], true),
        "resnet152" => ([3, 8, 36, 3], true),
        _ => return None,
    };
    Some(ResNet { units: units.into(), bottleneck })
}

fn dinov2(config: &Dinov2Config) -> Option<Dinov2> {
    let plain = config.model_type == "dinov2" && config.hidden_act == "gelu" && !config.use_swiglu_ffn;
    (plain && config.hidden_size.checked_rem(config.num_attention_heads)? == 0).then_some(Dinov2 {
        width: config.hidden_size.into(),
        hidden: u32::from(config.hidden_size) * u32::from(config.mlp_ratio),
        layers: config.num_hidden_layers.into(),
        heads: config.num_attention_heads.into(),
        patch: config.patch_size.into(),
        grid: config.image_size.checked_div(config.patch_size.into())?.into(),
        epsilon: config.layer_norm_eps,
    })
}
