//! The read-only routes of `--listen`.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use mps_shim_console::exit::{Exit, Failure};
use mps_shim_console::values::printable;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

use super::{Subject, connections, text};

/// The request line and all headers.
const LONGEST_HEAD: usize = 8192;

type Answer = Response<Full<Bytes>>;

/// A bare port is on loopback, and `:PORT` on every IPv4 interface. No name is looked up.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim().to_ascii_lowercase();
    let text = text.strip_prefix("http://").unwrap_or(&text).trim_end_matches('/');
    let on = |host: Ipv4Addr, port: &str| Some(SocketAddr::from((host, port.parse().ok()?)));
    match text.rsplit_once(':') {
        None => on(Ipv4Addr::LOCALHOST, text),
        Some(("localhost", port)) => on(Ipv4Addr::LOCALHOST, port),
        Some(("" | "*", port)) => on(Ipv4Addr::UNSPECIFIED, port),
        Some(_) => text.parse().ok(),
    }
    .ok_or_else(|| {
        "it is not a port, or an IP address and a port; write it like 9400 (loopback only), \
         :9400 (every IPv4 interface), 10.0.0.5:9400 or [::]:9400"
            .into()
    })
}

/// Binds now, and serves on the current `LocalSet`.
pub fn serve(subject: Rc<dyn Subject>, address: SocketAddr) -> Result<(), Failure> {
    let listener = bind(address).map_err(|error| {
        let remedy = match error.kind() {
            io::ErrorKind::AddrInUse => "a port that is free",
            io::ErrorKind::PermissionDenied => "a port above 1023",
            _ => "an address that this container has, or :PORT for all of them",
        };
        let message = format!("cannot listen on {address}: {error}; give --listen {remedy}");
        Failure::new(Exit::Shim, message)
    })?;
    tracing::info!(address = %listener.local_addr()?, "serving health and metrics over HTTP");
    tokio::task::spawn_local(connections::serve(async move || {
        let (stream, _) = listener.accept().await?;
        Ok(Some(exchange(subject.clone(), stream)))
    }));
    Ok(())
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = std::net::TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

/// Serves one request on each connection, and never reads its body.
async fn exchange(subject: Rc<dyn Subject>, stream: TcpStream) -> hyper::Result<()> {
    let service = service_fn(|request| {
        let answer = route(&*subject, request.method(), request.uri().path());
        async { Ok::<_, Infallible>(answer) }
    });
    http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_header_size(LONGEST_HEAD)
        .serve_connection(TokioIo::new(stream), service)
        .await
}

fn route(subject: &dyn Subject, method: &Method, path: &str) -> Answer {
    if ![Method::GET, Method::HEAD].contains(method) {
        let mut refusal = line(StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD are served");
        refusal.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        return refusal;
    }
    match path.trim_end_matches('/') {
        "/livez" => verdict(subject.live()),
        "/readyz" => verdict(subject.ready()),
        "/status" => status(subject),
        "/metrics" => metrics(subject),
        _ => line(StatusCode::NOT_FOUND, "the routes are /livez, /readyz, /status and /metrics"),
    }
}

fn verdict(verdict: Result<(), String>) -> Answer {
    match verdict {
        Ok(()) => line(StatusCode::OK, "ok"),
        Err(why) => line(StatusCode::SERVICE_UNAVAILABLE, &printable(&why)),
    }
}

fn status(subject: &dyn Subject) -> Answer {
    let mut status = json!(subject.status());
    drop_arguments(&mut status);
    answer(StatusCode::OK, "application/json", text::json(&status))
}

/// Arguments such as `--api-key` are secrets, and anyone who reaches the port may read.
fn drop_arguments(status: &mut Value) {
    match status.get_mut("command") {
        Some(Value::Array(words)) => words.truncate(1),
        Some(Value::String(line)) => line.truncate(line.find(' ').unwrap_or(line.len())),
        _ => {}
    }
    match status {
        Value::Object(fields) => fields.values_mut().for_each(drop_arguments),
        Value::Array(items) => items.iter_mut().for_each(drop_arguments),
        _ => {}
    }
}

fn metrics(subject: &dyn Subject) -> Answer {
    let mut registry = Registry::default();
    subject.metrics(&mut registry);
    let mut body = String::new();
    match prometheus_text::encode(&mut body, &registry) {
        Ok(()) => answer(StatusCode::OK, prometheus_text::CONTENT_TYPE, body),
        Err(_) => line(StatusCode::INTERNAL_SERVER_ERROR, "the metrics could not be encoded"),
    }
}

fn line(status: StatusCode, line: &str) -> Answer {
    answer(status, "text/plain; charset=utf-8", format!("{line}\n"))
}

fn answer(status: StatusCode, content_type: &'static str, body: String) -> Answer {
    let mut answer = Response::new(Full::from(body));
    *answer.status_mut() = status;
    answer.headers_mut().extend([
        (CONTENT_TYPE, HeaderValue::from_static(content_type)),
        (X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
    ]);
    answer
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn addresses_as_people_type_them() {
        for (text, address) in [
            (" 9400 ", "127.0.0.1:9400"),
            ("LocalHost:9400", "127.0.0.1:9400"),
            ("http://127.0.0.1:9400/", "127.0.0.1:9400"),
            (":9400", "0.0.0.0:9400"),
            ("*:9400", "0.0.0.0:9400"),
            ("[::]:9400", "[::]:9400"),
        ] {
            assert_eq!(parse_address(text), Ok(address.parse().unwrap()), "{text}");
        }
        for text in ["", ":", "localhost", "127.0.0.1", "65536", "-1", "::1", "gpu-box:9400"] {
            assert!(parse_address(text).is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn an_address_reads_back_as_it_is_shown(host: std::net::IpAddr, port: u16) {
            let address = SocketAddr::new(host, port);
            prop_assert_eq!(parse_address(&address.to_string()), Ok(address));
        }
    }
}
