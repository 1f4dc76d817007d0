//! `card-reader UUID` drives the daemon's `Reader`, by the lines of its input: `read`, `cancel` (a
//! read that is given up at once), `close` and `drop`. It answers each with a line.

use std::time::Duration;
use std::{env, io};

use mps_shim_mps::nvml;
use mps_shim_mps::usage::Reader;
use mps_shim_protocol::Gpu;

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    // A reader's child is the program that it is in.
    if let [verb, uuid, denied_nodes @ ..] = &arguments[..]
        && verb == nvml::VERB
    {
        return nvml::serve(
            &Gpu(uuid.clone()),
            &Vec::from_iter(denied_nodes.iter().map(Into::into)),
        );
    }
    let gpu = Gpu(arguments[0].clone());
    let mut reader = Reader::new(gpu.clone());
    for line in io::stdin().lines() {
        let line = line?;
        match line.as_str() {
            "read" => {
                println!("done {}", serde_json::to_string(&reader.read().await)?);
                continue;
            }
            "cancel" => drop(tokio::time::timeout(Duration::ZERO, reader.read()).await),
            "close" => assert!(reader.close().await),
            "drop" => reader = Reader::new(gpu.clone()),
            other => panic!("{other:?} is no order"),
        }
        println!("done null");
    }
    Ok(())
}
