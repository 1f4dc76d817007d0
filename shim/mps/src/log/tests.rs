use super::Entry::*;
use super::*;

fn read(source: &str, texts: &[&str]) -> Vec<Entry> {
    let mut log = Log::default();
    let read = |text| log.read(&format!("[2026-01-01 06:12:07.056 {source}   689] {text}"));
    texts.iter().filter_map(read).collect()
}

#[test]
fn a_fault_is_told_once_with_the_pid_that_it_names() {
    let lines = [
        "Client {PID: 699, Context: 1} encountered a fatal GPU error.",
        "Server is handling a fatal GPU error.",
        "Client {PID: 700, Context ID: 1} on device 0 to be torn down",
        "Failed to accept client {PID: 701, Context ID: 0} with status 807",
    ];
    assert_eq!(read("Server", &lines), [Named(699), Fault]);
}

#[test]
fn a_client_is_followed_from_its_arrival_to_its_departure() {
    let lines = [
        "Client {PID: 7, Context ID: 0} connected",
        "Client {PID: 7, Context ID: 10} connected",
        "Client {PID: 7, Context ID: 10} exiting. Number of active client contexts is 0.",
        "Client process 7 disconnected",
    ];
    let life = [Attached(7), ContextOpened(7), ContextClosed(7), Detached(7)];
    assert_eq!(read("Server", &lines), life);
}

#[test]
fn a_client_refused_as_one_too_many_leaves_only_once() {
    let lines = [
        "Failed to accept new client. Maximum number of clients (48) reached.",
        "Client process 0 disconnected",
        "Client process 0 disconnected",
    ];
    assert_eq!(read("Server", &lines), [Full, Detached(0)]);
}

#[test]
fn only_the_server_s_complaint_of_credentials_tells_of_a_death() {
    let complaint = ["User did not send valid credentials"];
    assert_eq!(read("Control", &complaint), []);
    assert_eq!(read("Server", &complaint), [LostNewcomer]);
    assert_eq!(read("Other", &complaint), [LostNewcomer]);
}

#[test]
fn older_and_newer_drivers_tell_the_same_in_other_words() {
    let lines = [
        "Status of client {7, 1} is ACTIVE",
        "Status of client {PID: 7, Context ID: 1} is ACTIVE",
        "Client process 7 encountered a fatal GPU error.",
        "Server has begun teardown sequence to handle a fatal GPU error.",
        "Status of client {7, 1} is INACTIVE",
        "Client {7, 1} exit",
        "Client process disconnected",
    ];
    assert_eq!(read("Other", &lines), [ContextOpened(7), Named(7), Fault, ContextClosed(7)]);
}

fn listing(clients: &[i32]) -> [Server; 1] {
    [Server { pid: 1, state: UNTOLD.into(), clients: clients.into() }]
}

#[test]
fn with_no_status_a_fault_lasts_while_a_client_with_a_sticky_error_does() {
    let mut log = Log::default();
    for line in [
        "[ Other 1] Status of client {7, 1} is ACTIVE",
        "[ Other 1] Server is handling a fatal GPU error.",
        "[ Other 1] The following devices will be reset:",
        "[ Other 1] 9",
        "[ Other 1] The following clients have a sticky error set:",
        "[ Control 2] 9",
        "[ Other 1] 7",
        "[ Other 1] 8",
        "[ Other 1] Client {8, 1} exit",
    ] {
        log.read(line);
    }
    for (clients, state) in [([7, 9], "FAULT"), ([8, 9], "ACTIVE")] {
        let mut servers = listing(&clients);
        assert_eq!((log.compare(&mut servers), &*servers[0].state), (None, state));
    }
}

#[test]
fn an_adopted_server_s_log_need_not_tell_of_its_earlier_clients() {
    let mut log = Log::default();
    let found = [[7], [7], [7], [8], [8]].map(|pids| log.compare(&mut listing(&pids)));
    assert_eq!(found, [None, None, None, None, Some(LogTrouble::NotUnderstood)]);
}

#[test]
fn a_log_that_stops_repeating_our_questions_is_silent() {
    let mut log = Log::default();
    let found = [false, true, false, true].map(|is_written| {
        is_written.then(|| log.read("[ Control 2] Cmd:get_server_list"));
        log.compare(&mut [])
    });
    assert_eq!(found, [None, None, Some(LogTrouble::Silent), None]);
}

#[test]
fn a_context_s_gpu_and_a_fault_s_are_told() {
    let gpu = Gpu("GPU-0f447d8a-e03f-6ad2-a23f-2815fa99bcf0".into());
    for uuid in [&gpu.0, "0xf447d8a-0xe03f6ad2-0xa23f2815-0xfa99bcf0"] {
        let lines = [
            &format!("Device NVIDIA H200 (uuid {uuid}) is associated"),
            "Status of client {PID: 7, Context ID: 1} is ACTIVE",
            "The following devices will be reset:",
            "1",
            "The following client process have a sticky error set:",
            "7",
        ];
        let found = read("Server", &lines);
        let is_right = matches!(found[..], [ContextLocated { pid: 7, device }, DeviceReset(1)] if device.is(&gpu));
        assert!(is_right, "{found:?}");
    }
}

#[test]
fn a_quit_counts_unless_it_is_refused() {
    for (lines, expected) in [
        (["Cmd: quit -t 5", "UI closed"], &[Quitting][..]),
        (["Cmd:shutdown_server 9", "UI closed"], &[Quitting]),
        (["Cmd:quit", "Not enough privilege to execute quit command"], &[]),
        (["Cmd:shutdown_server 5", "Server 5 not found"], &[]),
    ] {
        assert_eq!(read("Control", &lines), expected, "{lines:?}");
    }
}
