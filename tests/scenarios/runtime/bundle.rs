//! The runtime as an engine calls it, in front of a stand-in that only notes its arguments.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use mps_shim_tests::{Daemon, Gpu};
use serde_json::{Value, json};

use crate::engine::succeed;

pub struct Bundle(pub Gpu);

impl Bundle {
    /// On a host with two GPUs.
    pub fn new() -> Self {
        let bundle = Self(Gpu::setup().gpus(2).daemon(Daemon::NotStarted).start());
        for (index, uuid) in bundle.0.uuids().iter().enumerate() {
            fs::create_dir(bundle.file(uuid)).unwrap();
            symlink(uuid, bundle.file(&index.to_string())).unwrap();
        }
        bundle.program("runc", "echo runc \"$@\"");
        bundle
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.directory().join(name)
    }

    pub fn program(&self, name: &str, script: &str) {
        fs::write(self.file(name), format!("#!/bin/sh\n{script}")).unwrap();
        fs::set_permissions(self.file(name), Permissions::from_mode(0o755)).unwrap();
    }

    pub fn runtime(&self, words: &str) -> Command {
        let mut command = self.0.shim(words);
        let here = self.0.directory();
        command.arg0("mps-shim-runtime").env("MPS_SHIM_DIRECTORY", here).current_dir(here);
        command.env("MPS_SHIM_NEXT_RUNTIME", self.file("runc"));
        command
    }

    /// The spec's text afterwards.
    pub fn create(&self, spec: &str) -> String {
        fs::write(self.file("config.json"), spec).unwrap();
        assert_eq!(
            succeed(&mut self.runtime("--root r create -b . id")),
            "runc --root r create -b . id"
        );
        fs::read_to_string(self.file("config.json")).unwrap()
    }

    pub fn edited(&self, spec: &Value) -> Value {
        serde_json::from_str(&self.create(&spec.to_string())).unwrap()
    }
}

pub fn spec(variables: &str, command: &str) -> Value {
    let words = |text: &str| json!(text.split(' ').collect::<Vec<_>>());
    json!({ "process": { "env": words(variables), "args": words(command) } })
}

pub fn with(mut spec: Value, key: &str, value: Value) -> Value {
    spec[key] = value;
    spec
}

pub fn variable<'a>(spec: &'a Value, name: &str) -> Option<&'a str> {
    let mut lines = spec["process"]["env"].as_array()?.iter().filter_map(Value::as_str);
    lines.find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
}

pub fn source<'a>(spec: &'a Value, destination: &str) -> Option<&'a str> {
    spec["mounts"].as_array()?.iter().find(|mount| mount["destination"] == destination)?["source"]
        .as_str()
}
