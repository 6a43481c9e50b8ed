//! Drives the built `kshot` and `kshot-worker` as a user would: as processes, with no environment but a cache folder of their own.

mod cluster;

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering},
    thread::sleep,
    time::{Duration, Instant},
};

pub use cluster::Cluster;
use image::{GrayImage, Luma, Rgb, RgbImage};
// Other crates' tests use it. As a plain dependency here, it gives `cargo build` the same features as `cargo test`.
use proptest as _;
use serde_json::Value;
use tempfile::TempDir;

/// Trains in under a second. Its meta-batch is no power of two, and its width no multiple of a register.
const SMALL_JOB: &str = "
data = { source = 'glyphs', image_size = 16, glyphs = { classes = 50, images_per_class = 6 } }
episodes = { ways = 3, shots = 1, queries = 2 }
backbone.conv4.filters = 10
method.maml = { inner_steps = 2, inner_rate = 0.1 }
train = { updates = 30, meta_batch = 7, rate = 0.01, checkpoint_seconds = 0 }
eval = { every = 10, episodes = 30 }
";

/// The same on the images of [`Sandbox::write_images`].
const FOLDER_JOB: &str = "
data = { path = 'images', image_size = 16, channels = 1 }
episodes = { ways = 2, shots = 1, queries = 2 }
backbone.conv4.filters = 10
method.protonet = {}
train = { updates = 20, meta_batch = 2 }
eval = { every = 10, episodes = 30 }
";

/// Returns the path of the executable `name`, which `make build` writes beside this package's own.
pub fn program(name: &str) -> PathBuf {
    let mock_worker = std::env::var_os("CARGO_BIN_EXE_kshot-stand-in").expect("Cargo sets it for integration tests");
    let path = Path::new(&mock_worker).with_file_name(name);
    assert!(path.exists(), "{} is missing; run the tests with `make test`", path.display());
    path
}

/// Waits for `probe` to give something.
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < Duration::from_secs(300), "gave up waiting for {what}");
        sleep(Duration::from_millis(10));
    }
}

pub fn signal(pid: u32, name: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{name} {pid}")]).status().unwrap().success());
}

pub fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// A folder to work in, which starts with the jobs `small.toml` and `folder.toml`.
pub struct Sandbox {
    folder: TempDir,
    started: AtomicU32,
}

impl Default for Sandbox {
    fn default() -> Self {
        let sandbox = Self { folder: tempfile::tempdir().unwrap(), started: AtomicU32::new(0) };
        fs::write(sandbox.path("small.toml"), SMALL_JOB).unwrap();
        fs::write(sandbox.path("folder.toml"), FOLDER_JOB).unwrap();
        sandbox
    }
}

impl Sandbox {
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Starts `program` with the words of `arguments`.
    pub fn start(&self, program: &Path, arguments: &str, environment: &[(&str, &str)]) -> Process {
        let number = self.started.fetch_add(1, Ordering::Relaxed);
        let [stdout, stderr] = ["out", "err"].map(|stream| self.path(&format!(".{number}.{stream}")));
        let mut command = Command::new(program);
        command
            .args(arguments.split_whitespace())
            .current_dir(self.path(""))
            .env_clear()
            .env("XDG_CACHE_HOME", self.path(&format!(".{number}.cache")))
            .envs(environment.iter().copied());
        command
            .stdin(Stdio::null())
            .stdout(fs::File::create(&stdout).unwrap())
            .stderr(fs::File::create(&stderr).unwrap());
        Process { child: command.spawn().unwrap(), stdout, stderr }
    }

    pub fn kshot(&self, arguments: &str) -> Process {
        self.start(&program("kshot"), arguments, &[])
    }

    /// The name of each short preset, and the command that runs a few updates of each of its stages on glyphs.
    pub fn short_presets(&self) -> Vec<(String, String)> {
        let small = "--set data.source=glyphs --set data.glyphs.classes=60 --set backbone.conv4.filters=10 \
                     --set train.meta_batch=3 --set eval.episodes=10";
        let stages =
            [("[pretrain]", " --set pretrain.updates=3 --set train.block=2"), ("[train]", " --set train.updates=4")];
        let with_command = |preset: &str| {
            let text = self.kshot(&format!("presets {preset}")).succeeds();
            let own = stages.iter().filter(|stage| text.contains(stage.0));
            (preset.to_owned(), own.fold(format!("run {preset} {small}"), |all, stage| all + stage.1))
        };
        let presets = self.kshot("presets").succeeds();
        let short =
            Vec::from_iter(presets.split_whitespace().filter(|word| word.ends_with("-short")).map(with_command));
        assert!(short.len() >= 34);
        short
    }

    /// Ten classes of four striped images in `images/`, each class with stripes of its own.
    pub fn write_images(&self) {
        for (class, image) in (0..10).flat_map(|class| (0..4).map(move |image| (class, image))) {
            let shade = |x, y| Luma([((x * (1 + class % 3) + y * (class / 3)) * 16 + image * 9) as u8]);
            fs::create_dir_all(self.path(&format!("images/class{class}"))).unwrap();
            GrayImage::from_fn(20 + image, 20, shade)
                .save(self.path(&format!("images/class{class}/{image}.png")))
                .unwrap();
        }
    }

    /// The rows that an embedding job left in the folder `out`.
    pub fn embeddings(&self, out: &str) -> Vec<Vec<f32>> {
        let file = npyz::NpyFile::new(fs::File::open(self.path(out).join("embeddings.npy")).unwrap()).unwrap();
        let width = file.shape()[1] as usize;
        file.into_vec::<f32>().unwrap().chunks(width).map(Vec::from).collect()
    }

    /// Embeds the images of `fixtures/hub.py` with the model that the TOML `model` names, and compares the features with
    /// those that timm or transformers gave under `name`. Gives the largest difference.
    pub fn distance_from_upstream(&self, name: &str, model: &str, side: u32, environment: &[(&str, &str)]) -> f32 {
        fs::create_dir_all(self.path("patterns")).unwrap();
        for i in 0..2 {
            let pixel = |x, y| Rgb([0, 1, 2].map(|c| (x * (3 + c) + y * (5 + i) + x * y / (7 + i + c)) as u8));
            RgbImage::from_fn(side, side, pixel).save(self.path(&format!("patterns/{i}.png"))).unwrap();
        }
        fs::write(self.path("hub.toml"), format!("embed.{model}\ndata = {{ path = 'patterns', crop = 1 }}")).unwrap();
        let out = format!("features/{}", self.started.load(Ordering::Relaxed));
        self.start(&program("kshot"), &format!("run hub.toml --out {out}"), environment).succeeds();

        let upstream: Value = serde_json::from_str(include_str!("../fixtures/hub_features.json")).unwrap();
        let expected = serde_json::from_value::<Vec<Vec<f32>>>(upstream[name].clone()).unwrap().concat();
        let found = self.embeddings(&out).concat();
        assert_eq!(found.len(), expected.len());
        found.iter().zip(expected).map(|(found, expected)| (found - expected).abs()).fold(0.0, f32::max)
    }

    /// The numbers of the complete checkpoints of job 1 in the state folder `state`, in order.
    pub fn checkpoints(&self, state: &str) -> Vec<u64> {
        let files = fs::read_dir(self.path(state).join("checkpoints/1")).into_iter().flatten().flatten();
        let mut numbers: Vec<_> =
            files.filter_map(|file| file.file_name().to_str()?.strip_suffix(".json")?.parse().ok()).collect();
        numbers.sort();
        numbers
    }

    /// What must not depend on how the job in the output folder `out` was run: its result but for the timings, and its model.
    pub fn essence(&self, out: &str) -> (Value, Vec<u8>) {
        let mut result: Value = serde_json::from_slice(&fs::read(self.path(out).join("result.json")).unwrap()).unwrap();
        assert_eq!(result["weights_sha256"].as_str().unwrap().len(), 64);
        for stage in ["/train", "/pretraining/train"] {
            for timing in ["seconds", "episodes_per_second"] {
                assert!(result.pointer_mut(stage).is_none_or(|stage| stage[timing].take().as_f64().unwrap() > 0.0));
            }
        }
        (result, fs::read(self.path(out).join("model.safetensors")).unwrap())
    }

    pub fn assert_same_outputs(&self, out: &str, expected: &str) {
        let (found, expected) = (self.essence(out), self.essence(expected));
        assert_eq!(found.0, expected.0, "{out}");
        assert!(found.1 == expected.1, "the model in {out} differs");
    }
}

/// Dropping it is `kill -9`.
pub struct Process {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Process {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn children(&self) -> Vec<u32> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
        let lists: String =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
        lists.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    /// Waits for it to exit with `status`, having said each of `words` on standard error. Gives its standard output.
    #[track_caller]
    pub fn exits(mut self, status: i32, words: &[&str]) -> String {
        let found = eventually("a process to exit", || self.child.try_wait().unwrap());
        let stderr = self.stderr();
        assert!(
            found.code() == Some(status) && words.iter().all(|word| stderr.contains(word)),
            "{found}, and not {status} with {words:?}:\n{stderr}"
        );
        fs::read_to_string(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn succeeds(self) -> String {
        self.exits(0, &[])
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeds()).unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
