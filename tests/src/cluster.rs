//! A coordinator on a sandbox's folder `state`, and the programs that call it.

use std::fs;

use kshot_proto::access::{Authorised, Link};
use serde_json::Value;

use crate::{Process, Sandbox, eventually, program};

pub struct Cluster<'a> {
    sandbox: &'a Sandbox,
    pub address: String,
    /// Taking it out is `kill -9`.
    pub coordinator: Option<Process>,
    options: String,
    environment: &'a [(&'a str, &'a str)],
}

impl<'a> Cluster<'a> {
    pub fn start(sandbox: &'a Sandbox, options: &str) -> Self {
        Self::start_at(sandbox, "127.0.0.1:0", options, &[])
    }

    pub fn start_at(sandbox: &'a Sandbox, address: &str, options: &str, environment: &'a [(&str, &str)]) -> Self {
        let mut cluster =
            Self { sandbox, address: address.to_owned(), coordinator: None, options: options.to_owned(), environment };
        cluster.restart();
        cluster
    }

    /// Kills the coordinator, if there is one, and starts another at the same address.
    pub fn restart(&mut self) {
        self.coordinator = None;
        let arguments = format!("coordinator --state state --listen {} {}", self.address, self.options);
        let process = self.coordinator.insert(self.sandbox.start(&program("kshot"), &arguments, self.environment));
        self.address = eventually("the coordinator", || {
            assert!(!process.stderr().contains("error: "), "{}", process.stderr());
            Some(process.stderr().split_once("listening on ")?.1.split_once('\n')?.0.to_owned())
        });
    }

    pub fn log(&self) -> String {
        self.coordinator.as_ref().unwrap().stderr()
    }

    /// The options with which the holder of `state/<name>.token` reaches the coordinator.
    pub fn access(&self, name: &str) -> String {
        let tls = if self.sandbox.path("state/certificate.pem").exists() {
            "--certificate state/certificate.pem"
        } else {
            ""
        };
        format!("--coordinator {} --token-file state/{name}.token {tls}", self.address)
    }

    pub fn secret(&self, name: &str) -> String {
        fs::read_to_string(self.sandbox.path(&format!("state/{name}.token"))).unwrap().trim().to_owned()
    }

    pub fn channel(&self, name: &str) -> Authorised {
        Link::new(&self.address, &self.secret(name), None).unwrap().channel()
    }

    pub fn add_token(&self, name: &str, role: &str) {
        let secret = self.call(&format!("token create {name} --role {role}")).succeeds();
        fs::write(self.sandbox.path(&format!("state/{name}.token")), secret).unwrap();
    }

    pub fn call(&self, command: &str) -> Process {
        self.call_as("admin", command)
    }

    pub fn call_as(&self, name: &str, command: &str) -> Process {
        self.sandbox.kshot(&format!("{command} {}", self.access(name)))
    }

    pub fn worker(&self) -> Process {
        self.sandbox.start(&program("kshot-worker"), &format!("--threads 1 {}", self.access("worker")), &[])
    }

    pub fn stand_in(&self, options: &str) -> Process {
        self.sandbox.start(&program("kshot-stand-in"), &format!("{options} {}", self.access("worker")), &[])
    }

    pub fn job(&self, id: u64) -> Value {
        self.call(&format!("jobs {id} --json")).json()
    }

    pub fn workers(&self) -> Vec<Value> {
        serde_json::from_value(self.call("workers --json").json()).unwrap()
    }

    pub fn await_workers(&self, count: usize) {
        eventually("the workers", || (self.workers().len() == count).then_some(()));
    }

    /// Waits until the job, which must not end meanwhile, has made another update.
    pub fn await_progress(&self, id: u64) {
        let before = self.job(id)["done"].as_u64();
        eventually("an update", || {
            let job = self.job(id);
            assert_eq!(job["state"], "running", "the job ended before the fault: {job}");
            (job["done"].as_u64() > before).then_some(())
        });
    }
}
