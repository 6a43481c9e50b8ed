//! Choosing the device, and naming everything about it that can change a bit of a result.

use std::{fs, sync::Arc};

use anyhow::{Context, bail};
use kshot_kernels::SimdLevel;
use kshot_proto::{NumericClass, VERSION};

use crate::gpu::CudaDevices;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Choice {
    /// Every CUDA GPU if there are any, and otherwise the CPU
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone)]
pub enum Device {
    Cpu,
    Cuda(Arc<CudaDevices>),
}

impl Choice {
    pub fn open(self) -> anyhow::Result<Device> {
        match self {
            Self::Cpu => Ok(Device::Cpu),
            _ if tch::Cuda::is_available() => {
                let gpus = CudaDevices::open()
                    .context("the CUDA GPUs cannot be used, though `--device cpu` would do without")?;
                Ok(Device::Cuda(Arc::new(gpus)))
            }
            Self::Auto => Ok(Device::Cpu),
            Self::Cuda => bail!(
                "`--device cuda` was asked for, but libtorch finds no CUDA GPU; check `nvidia-smi`, or use `--device cpu`"
            ),
        }
    }
}

impl Device {
    pub fn get_gpus(&self) -> Option<&CudaDevices> {
        match self {
            Self::Cpu => None,
            Self::Cuda(gpus) => Some(gpus),
        }
    }

    pub fn numeric_class(&self, level: SimdLevel, libtorch: &str) -> String {
        let hardware = match self.get_gpus() {
            Some(gpus) => format!("cuda {}", gpus.model),
            // libtorch's own matrix products choose their code by the processor's model.
            None => format!("{}, {level}", processor()),
        };
        let software = format!("{libtorch}, kshot {VERSION}+{}", env!("BUILD_DIGEST"));
        NumericClass { hardware: &hardware, software: &software }.to_string()
    }
}

/// By the words of libtorch's allocators for a GPU and for main memory.
pub fn means_out_of_memory(message: &str) -> bool {
    ["out of memory", "can't allocate memory"].iter().any(|words| message.contains(words))
}

fn processor() -> String {
    let text = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let field = |name| {
        let mut fields = text.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
    };
    // A virtual machine may give one name to several generations, which the numbers tell apart.
    let numbers: Vec<_> =
        ["cpu family", "model", "CPU implementer", "CPU part"].into_iter().filter_map(field).collect();
    format!("{} ({})", field("model name").unwrap_or("cpu"), numbers.join("/"))
}
