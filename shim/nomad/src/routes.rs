//! Which call of Nomad's goes to which method of the plugin.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use hyper::{Request, Response};
use prost::Message;
use tonic::Status;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic_prost::ProstCodec;
use tower::service_fn;

use crate::messages::{
    DEVICE_PLUGIN, Health, PluginInfo, Reserve, Reserved, SERVING, SetConfig, StatsRequest,
};
use crate::plugin::Plugin;
use crate::settings;

pub async fn answer(plugin: Arc<Plugin>, request: Request<Body>) -> Response<Body> {
    let path = request.uri().path().to_owned();
    match path.strip_prefix("/hashicorp.nomad.plugins.").unwrap_or(&path) {
        "/grpc.health.v1.Health/Check" => unary(request, |()| Ok(Health { status: SERVING })).await,
        "/plugin.GRPCController/Shutdown" => {
            plugin.shutdown.notify_one();
            unary(request, |()| Ok(())).await
        }
        "base.proto.BasePlugin/PluginInfo" => unary(request, |()| Ok(plugin_info())).await,
        "base.proto.BasePlugin/ConfigSchema" => unary(request, |()| Ok(settings::schema())).await,
        "base.proto.BasePlugin/SetConfig" => {
            let configure = |config: SetConfig| {
                plugin.configure(&config.msgpack).map_err(Status::invalid_argument)
            };
            unary(request, configure).await
        }
        "device.DevicePlugin/Fingerprint" => streamed(request, |()| plugin.fingerprints()).await,
        "device.DevicePlugin/Stats" => {
            let stats = |asked: StatsRequest| {
                let seconds = asked.interval.map_or(0, |interval| interval.seconds);
                plugin.stats(Duration::from_secs(seconds.max(1).unsigned_abs()))
            };
            streamed(request, stats).await
        }
        "device.DevicePlugin/Reserve" => {
            let reserve = |asked: Reserve| {
                let task =
                    plugin.reserve(&asked.device_ids).map_err(Status::failed_precondition)?;
                Ok(Reserved { task: Some(task) })
            };
            unary(request, reserve).await
        }
        _ => Status::unimplemented(path).into_http(),
    }
}

fn plugin_info() -> PluginInfo {
    PluginInfo {
        kind: DEVICE_PLUGIN,
        api_versions: vec!["v0.1.0".into()],
        version: env!("CARGO_PKG_VERSION").into(),
        name: env!("CARGO_PKG_NAME").into(),
    }
}

async fn unary<Asked: Message + Default + 'static, Answer: Message + 'static>(
    request: Request<Body>,
    answer: impl Fn(Asked) -> Result<Answer, Status>,
) -> Response<Body> {
    let method = |asked: tonic::Request<Asked>| ready(answer(asked.into_inner()).map(Into::into));
    Grpc::new(ProstCodec::<Answer, Asked>::default()).unary(service_fn(method), request).await
}

async fn streamed<Asked, Answer, Answers>(
    request: Request<Body>,
    answers: impl Fn(Asked) -> Answers,
) -> Response<Body>
where
    Asked: Message + Default + 'static,
    Answer: Message + 'static,
    Answers: Stream<Item = Answer> + Send + 'static,
{
    let method = |asked: tonic::Request<Asked>| {
        ready(Ok(tonic::Response::new(answers(asked.into_inner()).map(Ok))))
    };
    let mut grpc = Grpc::new(ProstCodec::<Answer, Asked>::default());
    grpc.server_streaming(service_fn(method), request).await
}
