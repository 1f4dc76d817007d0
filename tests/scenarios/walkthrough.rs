//! The commands of docs/walkthrough.md, as they stand there, under a Docker of the scenario's own.
//!
//! The package and its unit are tested in `systemd`. Here small scripts stand in for dpkg, systemctl
//! and the image's Python.

use std::fs;

use mps_shim_tests::{Spawn, eventually, stage};

use crate::engine::Host;
use crate::runtime::node::{Engines, Node};

const PAGE: &str = include_str!("../../docs/walkthrough.md");
const IMAGE: &str = "pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime";
const STAND_INS: &str = r#"
    sudo() { "$@"; }
    dpkg() { ln -s "$HOME/mps-shim" "$HOME/programs/"; }
    systemctl() {
        case "$*" in
        "enable --no-reload mps-shim") ;;
        "start mps-shim")
            mps-shim daemon --keep-servers </dev/null >"$HOME/daemon.log" 2>&1 &
            until mps-shim health; do sleep 0.05; done ;;
        "reload docker")
            kill -HUP "$(cat /run/docker.pid)"
            until docker info | grep -q 'Runtimes:.*mps-shim'; do sleep 0.05; done ;;
        *) false ;;
        esac
    }
"#;

/// Each command of the page, with the output that the page shows for it.
fn steps() -> Vec<(String, String)> {
    let blocks = PAGE.split("```console").skip(1).map(|rest| rest.split("```").next().unwrap());
    let joined: String = blocks.map(|block| block.replace("\\\n", "")).collect();
    let split = |step: &str| {
        step.split_once('\n').map_or((step.into(), String::new()), |(command, output)| {
            (command.into(), output.into())
        })
    };
    joined.split("\n$ ").skip(1).map(split).collect()
}

/// Figures, times, ids and paths differ from run to run, so only plain words are compared.
fn has_the_words_of(shown: &str, said: &str) -> bool {
    let is_plain = |word: &&str| word.chars().all(char::is_alphabetic);
    let mut said = said.split_whitespace();
    shown.split_whitespace().filter(is_plain).all(|word| said.any(|it| it == word))
}

#[test]
fn its_commands_lead_from_a_fresh_host_to_two_tenants_with_budgets() {
    if !Engines::Current.are_here() {
        return;
    }
    let node =
        Node::with(Engines::Current, Host::without_daemon()).with_docker_that_lacks_the_runtime();
    node.succeed("rm /etc/default/mps-shim HERE/mps-shim-runtime");
    fs::write(node.file("python"), "#!/bin/sh\nexec tenant allocate=2048 idle\n").unwrap();
    node.succeed("chmod 755 HERE/python");
    node.succeed("docker create --name base IMAGE sh");
    node.succeed("docker cp HERE/python base:/bin/python");
    node.succeed(&format!("docker commit base {IMAGE}"));

    let run = |command: &str| {
        let simulator = format!("PATH=$PATH:{}", stage().bin().display());
        let mut shell = node.command("sh -c");
        shell
            .arg(format!("{STAND_INS}{simulator}\n{command}"))
            .env("LD_LIBRARY_PATH", stage().lib());
        shell.env("MPS_SIM_DIRECTORY", node.file("sim")).start()
    };
    // Dropping a shell would end what it has left running, such as the daemon.
    let mut shells = Vec::new();
    for (command, shown) in steps() {
        // What these two show follows the command before them by a moment.
        let may_lag = ["mps-shim ps", "mps-shim history"].iter().any(|it| command.starts_with(it));
        eventually(&format!("`{command}` prints what the page shows"), || {
            let shell = run(&command);
            assert_eq!(shell.wait(), 0, "{command}");
            let is_as_shown = has_the_words_of(&shown, &(shell.stdout() + &shell.stderr()));
            shells.push(shell);
            assert!(is_as_shown || may_lag, "{command}");
            is_as_shown
        });
        if command == "mps-shim ps" {
            run(&command).expect("budgets: 12288 MiB reserved");
        }
    }
    run("mps-shim history web").expect("of a budget of 4096 MiB");
}
