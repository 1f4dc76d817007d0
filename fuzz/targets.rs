//! One function for each family of parsers. None may panic, and what is accepted must make sense.
#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs};

use mps_shim_console::values;
use mps_shim_deploy::print::{Format, render};
use mps_shim_deploy::runtime::{Host, Spec, wire};
use mps_shim_deploy::{Environment, Request, Run};
use mps_shim_linux::procfs::Stat;
use mps_shim_mps::{control, gpus, limits, log::Log};
use mps_shim_policy::Event;
use mps_shim_preflight::memory_limit;
use mps_shim_protocol::{MAX_FRAME, Order, Report, decode, encode};
use mps_shim_serve::{http, socket};
use mps_shim_tenant::settings;
use serde_json::{Value, from_slice, to_value};
use tokio::runtime::{Builder, Runtime};

type Target = fn(&[u8], &str);

static TARGET: LazyLock<Target> =
    LazyLock::new(|| match env::var("FUZZ_TARGET").unwrap_or_default().as_str() {
        "values" => option_values,
        "notify" => notify,
        "wire" => agent_messages,
        "proc" => proc_files,
        "limits" => limits,
        "docker" => docker_arguments,
        "spec" => oci_spec,
        "tools" => tool_output,
        other => panic!("{other:?} is no target; seeds.tsv names them"),
    });

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes, &String::from_utf8_lossy(bytes)));

fn option_values(_: &[u8], text: &str) {
    if let Ok(duration) = values::duration(text) {
        let again = values::duration(&values::Brief(duration).to_string()).unwrap();
        assert!(duration.abs_diff(again).as_micros() <= 1000);
    }
    if let Ok(signal) = values::signal(text) {
        assert_eq!(values::signal(&values::signal_name(signal)), Ok(signal));
    }
    if let Ok(address) = http::parse_address(text) {
        assert_eq!(http::parse_address(&address.to_string()), Ok(address));
    }
    let _ = values::duration_or_forever(text);
    let _ = values::switch(text);
    let _ = settings::Signals::parse(text);
}

fn notify(bytes: &[u8], _: &str) {
    for line in mps_shim_tenant::notify::parse(bytes) {
        if let Ok(Event::WorkloadStatus(status)) = line {
            assert!(!values::printable(&status).contains(char::is_control));
        }
    }
}

fn agent_messages(bytes: &[u8], _: &str) {
    let mut buffer = [0; MAX_FRAME];
    if let Ok(report) = decode::<Report>(bytes)
        && let Ok(packet) = encode(&report, &mut buffer)
    {
        assert_eq!(decode::<Report>(packet).unwrap(), report);
    }
    if let Ok(order) = decode::<Order>(bytes)
        && let Ok(packet) = encode(&order, &mut buffer)
    {
        assert_eq!(decode::<Order>(packet).unwrap(), order);
    }
}

fn proc_files(bytes: &[u8], text: &str) {
    Stat::parse(bytes);
    let sockets = socket::address::parse(text, "mps-shim/77/");
    assert!(sockets.len() <= text.lines().count());
    mps_shim_protocol::DeviceNode::of(bytes);
}

fn limits(_: &[u8], text: &str) {
    for limit in memory_limit::parse(text).unwrap_or_default() {
        assert!(limit.bytes >= 1 << 20);
    }
    if let Ok(share) = limits::thread_percentage(text) {
        assert!(share > 0.0 && share <= 100.0);
    }
}

/// No argument can hold a zero byte, so that separates them.
fn docker_arguments(_: &[u8], text: &str) {
    let words: Vec<_> = text.split('\0').map(String::from).collect();
    let Ok(Some(mut run)) = Run::parse(&words) else { return };
    assert_eq!(Run::parse(&run.lines().concat()).unwrap().as_ref(), Some(&run));
    let command = render(Format::Command, &run, None).unwrap();
    assert_eq!(shlex::split(&command).unwrap().last(), run.arguments().last());
    for format in [Format::Compose, Format::Nomad, Format::Kubernetes] {
        let _ = render(format, &run, Some("shim"));
    }
    let _ = Request::take(&mut run, &Environment::from_lines(text.lines()));
}

/// Whatever is not the process's command and variables, a mount or an annotation must stay.
fn oci_spec(bytes: &[u8], _: &str) {
    static HOST: LazyLock<(PathBuf, Runtime)> = LazyLock::new(|| {
        let directory = env::temp_dir().join("mps-shim-fuzz");
        fs::create_dir_all(directory.join("GPU-00000000-0000-0000-0000-000000000000")).unwrap();
        (directory, Builder::new_current_thread().enable_all().build().unwrap())
    });
    let host = Host { directory: HOST.0.clone(), next: "runc".into() };
    let wired = |spec: &mut Spec| HOST.1.block_on(wire(spec, &HOST.0, "id", &host));
    let (Ok(mut spec), Ok(before @ Value::Object(_))) =
        (from_slice::<Spec>(bytes), from_slice(bytes))
    else {
        return;
    };
    let Ok(true) = wired(&mut spec) else { return };
    let after = to_value(&spec).unwrap();
    for (place, edited) in
        [("", ["process", "mounts", "annotations"]), ("/process", ["args", "env", "env"])]
    {
        let fields = before.pointer(place).and_then(Value::as_object).into_iter().flatten();
        for (key, value) in fields.filter(|(key, _)| !edited.contains(&key.as_str())) {
            assert_eq!(&after.pointer(place).unwrap()[key], value);
        }
    }
    let last_word = |spec: &Value| spec["process"]["args"].as_array()?.last().cloned();
    assert!(last_word(&before).is_none_or(|word| Some(word) == last_word(&after)));
    assert!(matches!(wired(&mut spec), Ok(false)), "a second edit changes nothing");
}

fn tool_output(_: &[u8], text: &str) {
    assert!(control::pids(text).is_none_or(|pids| pids.is_sorted()));
    let mut log = Log::default();
    for line in text.lines() {
        log.read(line);
    }
    let cards: Vec<_> = text.lines().filter_map(gpus::parse_card).collect();
    let inventory = gpus::Inventory { cards, lost: Vec::new() };
    let _ = gpus::groups(&inventory, &[text.lines().last().unwrap_or_default().into()]);
}
