//! Starts the double, and a runtime whose `gs://b` is an empty bucket on it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use plugbay::Runtime;
use plugbay_tests::{built, isolated};
use serde_json::{Value, json};

pub struct Double {
    server: Child,
    pub url: String,
    back_door: String,
}

impl Double {
    pub fn start() -> Self {
        let mut command = Command::new(built("gcs-double"));
        let mut server = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let (url, back_door) = line.split_once(" http://").unwrap();
        let double = Self { server, url: url.into(), back_door: back_door.into() };
        double.post("/storage/v1/b", json!({"name": "b"}));
        double
    }

    pub fn runtime(&self) -> Runtime {
        let options = [("endpoint", &*self.url), ("anonymous", "true"), ("retry_delay", "0.001")];
        let builder = isolated().plugin(built("libplugbay_plugin_gcs.so"));
        options
            .iter()
            .fold(builder, |it, &(key, value)| it.option("gcs", key, value))
            .build()
            .unwrap()
    }

    /// A request through the back door, which owes nothing to the plugin.
    fn call(&self, method: &str, target: &str, body: &str) -> Vec<u8> {
        let (mut stream, length) = (TcpStream::connect(&self.back_door).unwrap(), body.len());
        let head =
            format!("{method} {target} HTTP/1.1\r\nConnection: close\r\nContent-Length: {length}");
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        let mut reply = Vec::new();
        stream.read_to_end(&mut reply).unwrap();
        assert!(reply.starts_with(b"HTTP/1.1 2"), "{}", String::from_utf8_lossy(&reply));
        reply.split_off(reply.windows(4).position(|it| it == b"\r\n\r\n").unwrap() + 4)
    }

    pub fn post(&self, target: &str, body: Value) -> Value {
        serde_json::from_slice(&self.call("POST", target, &body.to_string())).unwrap()
    }

    pub fn get(&self, target: &str) -> Value {
        serde_json::from_slice(&self.call("GET", target, "")).unwrap()
    }

    /// Gives `fault` to the next request that has `matching` in its method and target.
    pub fn fail(&self, matching: &str, fault: &str) {
        self.post(
            "/control/faults",
            json!({"matching": matching, "fault": fault, "after": 0, "times": 1}),
        );
    }

    pub fn log(&self) -> Vec<Value> {
        serde_json::from_value(self.get("/control/log")).unwrap()
    }

    pub fn wait_until(&self, is_done: impl Fn(&Self) -> bool) {
        let poll = |_| {
            std::thread::sleep(Duration::from_millis(5));
            is_done(self)
        };
        assert!((0..20_000).any(poll), "it never happened");
    }

    pub fn content(&self, name: &str) -> Vec<u8> {
        self.call("GET", &format!("/storage/v1/b/b/o/{}?alt=media", name.replace('/', "%2F")), "")
    }

    pub fn names(&self) -> Vec<String> {
        let listing = self.get("/storage/v1/b/b/o");
        let items = listing["items"].as_array().into_iter().flatten();
        items.map(|item| item["name"].as_str().unwrap().into()).collect()
    }
}

impl Drop for Double {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut block = vec![0; length.min(65_521)];
    fastrand::Rng::with_seed(seed).fill(&mut block);
    let mut bytes = block.repeat(length / 65_521 + 1);
    bytes.truncate(length);
    bytes
}
