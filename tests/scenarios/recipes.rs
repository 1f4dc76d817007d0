//! The recipes of docs/recipes.md, with the real programs.

use std::fs;

use mps_shim_tests::{Gpu, Signal, Spawn};

use crate::engine::{has, repository};
use crate::faults::fault;

const OPEN_GPU: &str = "import ctypes, time; cuda = ctypes.CDLL('libcuda.so.1'); cuda.cuInit(0); \
    print('opened', cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0))";
/// Runs a script with the Python that Jupyter is installed in.
const BESIDE_JUPYTER: &str =
    r#"exec "$(dirname "$(realpath "$(command -v jupyter-server)")")/python3" "$@""#;

#[test]
fn jupyter_outlives_an_interrupt_and_a_notebook_s_fault() {
    if !has(&["jupyter-server --version"]) {
        return;
    }
    let gpu = Gpu::start();
    let neighbours = gpu.neighbours(1);
    let token = gpu.directory().file_name().unwrap();
    let server = "jupyter-server --ip 127.0.0.1 --no-browser --allow-root";
    let mut shim = gpu.shim(&format!("run --on-fault clients --stop-timeout 50s -- {server}"));
    shim.current_dir(gpu.directory()).env("HOME", gpu.directory()).env("JUPYTER_TOKEN", token);
    let shim = shim.start();
    let url = shim.expect("http://127.0.0.1:");
    let address = url.split('/').nth(2).unwrap();
    let mut browser = gpu.command("sh");
    browser.args(["-c", BESIDE_JUPYTER, "sh"]).arg(repository("tests/workloads/notebooks.py"));
    let browser = browser.arg(address).arg(token).start();
    let run = |cell: &str, output: &str| {
        browser.send(cell);
        browser.expect_stdout(output);
    };
    run("cpu kept = 42; print('set')", "cpu: set");
    run(&format!("gpu {OPEN_GPU}"), "gpu: opened 0");

    run("gpu print('sleeping', flush=True); time.sleep(600)", "gpu: sleeping");
    run("gpu interrupt", "gpu: KeyboardInterrupt");
    run("gpu !tenant stand=40x10", "standing");
    browser.send("gpu interrupt");
    shim.expect("client left");
    run("gpu print('still', cuda.cuInit(0))", "gpu: still 0");
    neighbours.assert_unhurt();
    drop(neighbours);

    run("gpu !tenant illegal", "gpu: restarting");
    run("cpu print(kept)", "cpu: 42");
    run(&format!("next {OPEN_GPU}"), "next: opened 0");
    assert_eq!(gpu.shim(&format!("health --shim {}", shim.pid())).finish().status, 0);

    shim.signal(Signal::SIGTERM);
    assert_eq!(shim.wait(), 0);
}

#[test]
fn supervisord_s_programs_are_restarted_and_stopped_without_harm() {
    if !has(&["supervisord --version", "supervisorctl --help"]) {
        return;
    }
    let gpu = Gpu::start();
    let settings = gpu.directory().join("supervisord.conf");
    let text = "[supervisord]\nlogfile = %(here)s/log/supervisord\npidfile = %(here)s/pid\n\
        childlogdir = %(here)s/log\n\
        [unix_http_server]\nfile = %(here)s/socket\n\
        [supervisorctl]\nserverurl = unix://%(here)s/socket\n\
        [rpcinterface:supervisor]\n\
        supervisor.rpcinterface_factory = supervisor.rpcinterface:make_main_rpcinterface\n\
        [program:worker]\ncommand = tenant stand=40x10\n\
        autorestart = true\nstartretries = 10\nstopwaitsecs = 40\n\
        stdout_logfile = /dev/stdout\nstdout_logfile_maxbytes = 0\n";
    fs::write(&settings, text).unwrap();
    let mut shim =
        gpu.shim("run --on-fault clients --stop-timeout 50s -- supervisord --nodaemon -c");
    let shim = shim.arg(&settings).start();
    shim.expect_stdout("standing");

    fault(&gpu);
    shim.expect(r#"how="poisoned""#);
    shim.expect_stdout("standing");

    let neighbours = gpu.neighbours(2);
    let mut restart = gpu.command("supervisorctl");
    assert_eq!(restart.arg("-c").arg(&settings).args(["restart", "worker"]).finish().status, 0);
    shim.expect("keeping its GPU memory");
    shim.expect_stdout("standing");

    shim.signal(Signal::SIGTERM);
    assert_eq!(shim.wait(), 0);
    shim.expect(r#"how="drained""#);
    neighbours.assert_unhurt();
}
