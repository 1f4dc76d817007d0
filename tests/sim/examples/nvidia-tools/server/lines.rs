//! What the server logs of its clients, in each driver's words and spelling.

use mps_shim_sim::code;
use mps_shim_sim::machine::{GPU_NAME, Gpu};

use crate::dialect::{Wording, wording};
use crate::log::server_log;

fn is_old() -> bool {
    wording() == Wording::Until575
}

pub fn arrived(pid: i32, id: usize) {
    if is_old() {
        return server_log!("Creating worker thread");
    }
    server_log!("Client {{PID: {pid}, Context ID: {id}}} connected");
    server_log!("Creating worker thread for client {{PID: {pid}, Context ID: {id}}}");
}

pub fn context_opened(pid: i32, id: usize, gpu: Gpu) {
    arrived(pid, id);
    server_log!("Device {GPU_NAME} (uuid {}) is associated", gpu.uuid());
    if is_old() {
        return server_log!("Status of client {{{pid}, {id}}} is ACTIVE");
    }
    server_log!("Status of client {{PID: {pid}, Context ID: {id}}} is ACTIVE");
}

pub fn refused_in_fault(pid: i32, id: usize) {
    if is_old() {
        return server_log!("Teardown in progress, client creation denied");
    }
    let client = format!("client {{PID: {pid}, Context ID: {id}}}");
    server_log!("Server teardown in progress. Refusing to accept new {client}");
    server_log!("Failed to accept {client} with status {}", code::SERVER_NOT_READY);
}

pub fn fell_silent(pid: i32, id: usize) {
    if is_old() {
        return server_log!("Receive command failed, assuming client exit");
    }
    server_log!(
        "Server failed to recevie command with status 806, assuming client {{PID: {pid}, Context ID: {id}}} exit"
    );
}

pub fn context_closed(pid: i32, id: usize, left: usize) {
    fell_silent(pid, id);
    let count = format!("Number of active client contexts is {left}.");
    if is_old() {
        server_log!("Client {{{pid}, {id}}} exit");
        return server_log!("Client disconnected. {count}");
    }
    server_log!("Client {{PID: {pid}, Context ID: {id}}} exiting. {count}");
}

pub fn disconnected(pid: i32) {
    if is_old() {
        return server_log!("Client process disconnected");
    }
    server_log!("Client process {pid} disconnected");
}

pub fn fault(device: usize, (pid, id): (i32, usize), victims: &[(i32, usize)]) {
    if is_old() {
        server_log!("Client process {pid} encountered a fatal GPU error.");
    } else {
        server_log!("Client {{PID: {pid}, Context: {id}}} encountered a fatal GPU error.");
    }
    if wording() == Wording::From590 {
        server_log!("Server has begun teardown sequence to handle a fatal GPU error.");
    } else {
        server_log!("Server is handling a fatal GPU error.");
    }
    victims.iter().for_each(|&(pid, id)| torn_down(device, pid, id));
    server_log!("The following devices will be reset:");
    server_log!("{device}");
    let clients = if is_old() { "clients" } else { "client process" };
    server_log!("The following {clients} have a sticky error set:");
    victims.iter().for_each(|(pid, _)| server_log!("{pid}"));
}

fn torn_down(device: usize, pid: i32, id: usize) {
    if is_old() {
        return server_log!("Status of client {{{pid}, {id}}} is INACTIVE");
    }
    server_log!("Client {{PID: {pid}, Context ID: {id}}} on device {device} to be torn down");
    server_log!("All clients belonging to error trigging process {pid} will be torn down");
    server_log!(
        "Client {{PID: {pid}, Context ID: {id}}} on the error-trigging process {pid} to be torn down"
    );
}
